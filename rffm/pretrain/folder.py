"""A run's folder: who may use it, and where the run resumes from. Only rank 0 comes here."""

import contextlib
import filecmp
import json
import logging
import os
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import yaml

from rffm.checkpoint import FORMAT_1, Checkpoint, checkpoints, intact, read_header, step_of, warn_skipped
from rffm.config import Config
from rffm.config.loading import load_written
from rffm.errors import ConfigError, DamagedError, RffmError, listed
from rffm.files import LOCK, PARTIAL, atomically, locked, sync, unused
from rffm.pretrain.identity import Data, changed_settings, refuse_changes
from rffm.pretrain.metrics import METRICS, read_metrics
from rffm.pretrain.trainer import last_before_decay, same_decay_until

SETTINGS, FILES = "config.yaml", "data.json"

log = logging.getLogger("rffm")


def refuse_if_live(run: Path) -> None:
    """Raise if a run is going there. It creates nothing, so it can come before a model takes that run's memory."""
    if os.access(run / LOCK, os.F_OK):
        with locked(run):
            pass


def history(run: Path, config: Config) -> tuple[dict[str, Any], Data | None]:
    """Return what a resumed run keeps: its `data` settings that format 1 lacked, unless set, and what it trained on."""
    own = read_settings(run).data.model_dump() if _has_rows(run) and (run / SETTINGS).exists() else {}
    for path in checkpoints(run):
        with contextlib.suppress(DamagedError, KeyError):  # `take_over` names the problem
            own = read_header(path)["config"]["data"]
    kept = own.keys() & FORMAT_1["config"]["data"].keys() - config.data.model_fields_set
    return {key: own[key] for key in kept}, _noted_data(run) if checkpoints(run) else None


def _noted_data(run: Path) -> Data | None:
    """Return the recordings of the run's latest start."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Data(**json.loads((run / FILES).read_bytes()))
    return None


def take_over(run: Path, config: Config, data: Data, allow: Collection[str]) -> Checkpoint | None:
    """Prepare a locked folder for this run, and return the checkpoint to resume from. A refusal changes nothing."""
    paths, damaged = checkpoints(run), dict[Path, DamagedError]()
    found = intact(paths, damaged.__setitem__)
    start = next(found, None)
    changed = _check_same_run(run, start, config, data, allow).keys() - {"train.keep_checkpoints"}
    if changed and start and start.step == config.train.steps:
        finished = f"the run in {run} is finished, so the change of {listed(sorted(changed))} would train nothing"
        raise ConfigError(f"{finished}. Raise train.steps above {start.step:,}, or choose another folder")
    logged = max((row["step"] for row in read_metrics(run)), default=0) if _has_rows(run) else 0
    if logged and not (run / "checkpoints").exists() and _had_checkpoints_folder(run, logged):
        gone = f"{run} has trained to step {logged:,}, and its checkpoints folder is gone"
        raise RffmError(f"{gone}. Put that back to resume, or choose another folder to start again")
    earlier, earlier_step = (start.config, start.step) if start else (None, 0)
    if start and config.train.steps < start.config.train.steps and not _leads_to(start, config):
        ends = f"train.steps: the run in {run} is at step {start.step:,} of {start.config.train.steps:,}"
        raise ConfigError(f"{ends}, which is too late to end it at {config.train.steps:,}")
    while start and not _leads_to(start, config):
        start = next(found, None)

    step = start.step if start else 0
    for path, error in damaged.items():
        set_aside(path, error)
    if earlier and step < (latest := min(earlier_step, *map(last_before_decay, (earlier.train, config.train)))):
        log.warning("Step %s, the last before the decay, has no intact checkpoint. Going back to step %s", latest, step)
    elif not earlier and (damaged or _has_rows(run)):
        log.warning("%s has no intact checkpoint, so the run starts again from its first step", run)
    if earlier and earlier.train != config.train:
        ended = step == earlier.train.steps < config.train.steps  # with no decay, it goes on from its last checkpoint
        _keep_ending(run, earlier, [x for x in paths if x not in damaged and step_of(x) >= step + (not ended)], step)
    elif logged > step + config.train.checkpoint_every or (logged and not step):  # further back than after a kill
        _keep_copy(run / METRICS, run / "earlier" / f"metrics-to-step-{logged}.jsonl")
    (run / "checkpoints").mkdir(exist_ok=True)
    for place in ".", "checkpoints", "earlier/**", "failures/*":
        for leftover in list(run.glob(f"{place}/.*{PARTIAL}")):
            shutil.rmtree(leftover, ignore_errors=True)
    if not (run / METRICS).exists():
        write_text(run / METRICS, "")  # first: with a config.yaml, it marks the folder as a run's
    write_text(run / FILES, json.dumps(data._asdict(), indent=1))
    write_settings(run, config)
    sync(run.absolute().parent)
    return start


def write_text(path: Path, text: str) -> None:
    with contextlib.suppress(OSError):
        if path.read_bytes() == text.encode():
            return
    with atomically(path) as partial:
        partial.write_bytes(text.encode())


def read_settings(folder: Path, overrides: Iterable[str] = ()) -> Config:
    """Return the settings that a run wrote. Any that they lack came after format 1, and take that format's value."""
    config, added = load_written(folder / SETTINGS, overrides), FORMAT_1["config"]["data"]
    return config.with_data(**{key: added[key] for key in added.keys() - config.data.model_fields_set})


def write_settings(folder: Path, config: Config) -> None:
    write_text(folder / SETTINGS, yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False))


def set_aside(path: Path, error: DamagedError) -> None:
    """Rename a damaged checkpoint, so that it is neither replaced nor removed."""
    kept = path.rename(unused(path.parent, path.stem, ".damaged"))
    warn_skipped(path, DamagedError(f"{error}. It is now {kept.name}"))


def _leads_to(checkpoint: Checkpoint, config: Config) -> bool:
    return same_decay_until(checkpoint.step, checkpoint.config.train, config.train)


def _had_checkpoints_folder(run: Path, step: int) -> bool:
    """A run makes it at its start, but one of format 1 made it with its first checkpoint."""
    config = load_written(run / SETTINGS, ())
    return "split" in config.data.model_fields_set or step >= min(config.train.checkpoint_every, config.train.steps)


def _has_rows(run: Path) -> bool:
    return (run / METRICS).exists() and (run / METRICS).stat().st_size > 0


def _check_same_run(
    run: Path, newest: Checkpoint | None, config: Config, data: Data, allow: Collection[str]
) -> dict[str, str]:
    """Return the allowed changes, and refuse any other."""
    has_settings, has_metrics, has_rows = (run / SETTINGS).exists(), (run / METRICS).exists(), _has_rows(run)
    noted = _noted_data(run)
    if (run / FILES).exists() and not noted and not (newest and "data" in newest.header):
        raise RffmError(f"{run} holds a {FILES} that is not from a run; choose another folder")
    if newest:
        old, digest = newest.config, newest.header.get("data")
    elif has_settings and has_metrics:
        if not has_rows and not checkpoints(run):
            return {}  # that run never took a step
        old, digest = read_settings(run), noted and noted.digest
    elif has_settings or has_rows or checkpoints(run):
        raise RffmError(f"{run} already holds a run or a {SETTINGS} that cannot be resumed; choose another folder")
    else:
        return {}
    changes = changed_settings(old, config)
    if digest not in (None, data.digest):
        changes["data"] = data.since(noted.files) if noted else "other recordings"
    if (keep := config.train.keep_checkpoints) < min(old.train.keep_checkpoints, len(checkpoints(run))):
        changes["train.keep_checkpoints"] = f"was {old.train.keep_checkpoints}, and is now {keep}, which deletes some"
    refuse_changes(run, changes, allow)
    return changes


def _keep_ending(run: Path, config: Config, ending: list[Path], step: int) -> None:
    """Make a run's folder of a shorter run's last checkpoints and its metrics. A kill at any point loses none."""
    if not ending:
        return
    folder = run / "earlier" / f"steps-{config.train.steps}"
    for path in [*run.glob(METRICS), *ending]:
        _keep_copy(path, folder / path.relative_to(run))
    write_settings(folder, config)
    for path in folder.parent, run:
        sync(path)
    for path in ending:
        if step_of(path) > step:
            path.unlink()
    log.warning("The end of the run of %s steps is kept in %s", f"{config.train.steps:,}", folder)


def _keep_copy(path: Path, kept: Path) -> None:
    if not (kept.exists() and filecmp.cmp(path, kept, shallow=False)):
        with atomically(unused(kept.parent, kept.stem, kept.suffix)) as partial:
            shutil.copyfile(path, partial)
