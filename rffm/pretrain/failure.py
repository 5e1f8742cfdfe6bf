"""The artifact that a non-finite step leaves, and its replay."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from rffm.batch import TENSORS, PatchBatch
from rffm.checkpoint import checkpoints, intact, read_stored, step_of, write_stored
from rffm.data import Batches, open_data, with_paths
from rffm.display import Display
from rffm.errors import NonFiniteError, RffmError
from rffm.files import unused
from rffm.pretrain.folder import read_settings, write_settings, write_text
from rffm.pretrain.identity import Data
from rffm.pretrain.ranks import Ranks, join_ranks
from rffm.pretrain.trainer import Trainer

BATCH = "batch.safetensors"


def leave_artifact(run: Path, error: NonFiniteError, trainer: Trainer, training: Batches, data: Data) -> None:
    """Write the failed step's batch and settings, and add their place to the error. All ranks call it together."""
    own = {name: getattr(trainer.batch, name).cpu() for name in TENSORS} if trainer.batch else None
    parts = [part for part in trainer.ranks.gather(own) if part]
    if trainer.ranks.rank > 0:
        return
    step = trainer.done + 1
    folder = unused(run / "failures", f"step-{step:08d}")
    facts = {"step": step, "stage": error.stage, "tensor": error.tensor, "ranks": trainer.ranks.size}
    try:
        write_text(folder / "failure.json", json.dumps(facts | {"examples": training.origins(step)}, indent=1) + "\n")
        write_settings(folder, trainer.config)
        batch = {name: torch.cat([part[name] for part in parts]) for name in TENSORS}
        write_stored(folder / BATCH, batch, facts | {"data": data.digest})
        error.detail += f". To reproduce it: rffm replay {folder}"
    except RffmError as other:
        error.detail += f", and {other}"


class Replay(NamedTuple):
    start: int  # the step of the checkpoint that it began with, or 0
    step: int
    error: NonFiniteError


def replay(
    path: str | Path, data: Sequence[str | Path] = (), overrides: Iterable[str] = (), quiet: bool = True
) -> Replay:
    """Train from the last checkpoint up to a failure, and return the same error. It raises if that does not come.

    `path` is a failure's folder, or a run's for its latest. `data` says where the recordings are, if they have moved.
    """
    ranks = join_ranks()
    with ranks.failing_together():
        folder = _find(Path(path))
        facts, tensors = read_stored(folder / BATCH)
        config, step = with_paths(read_settings(folder, overrides), data), facts["step"]
        trainer, batch = Trainer(config, ranks), _rows(tensors, ranks, config.group_rows)
        earlier = [x for x in checkpoints(folder.resolve().parents[1]) if step_of(x) < step]
        trainer.start_from(next(intact(earlier), None) if ranks.rank == 0 else None)
        start, wanted = trainer.done, NonFiniteError(facts["stage"], facts["tensor"])
        try:
            with ranks.failing_together():
                if facts["stage"] != "input":  # which the weights have no part in
                    _catch_up(trainer, step - 1, facts["data"], quiet or ranks.rank > 0)
                trainer.done = step - 1
                found = f"the loss is {trainer.advance(batch).loss:.4f}"
        except NonFiniteError as error:
            if (trainer.done + 1, error.args) == (step, wanted.args):
                return Replay(start, step, error)
            found = f"at step {trainer.done + 1} {error}"
        setting = f"{trainer.device.type}, {ranks.size} of the run's {facts['ranks']} ranks, from step {start}"
        raise RffmError(f"not reproduced ({setting}). In the run, at step {step} {wanted}. Now {found}")


def _catch_up(trainer: Trainer, step: int, digest: str, quiet: bool) -> None:
    if trainer.done == step:
        return
    training, held_out = open_data([], trainer.config)
    if Data.of(training, held_out).digest != digest:
        raise RffmError("the recordings are not those that the run had, so its steps cannot be taken again")
    steps = range(trainer.done + 1, step + 1)
    with Display(step, quiet=quiet) as display, contextlib.closing(trainer.batches(training, steps)) as batches:
        for number, batch in zip(steps, batches, strict=True):
            display.show(number, f"loss {trainer.advance(batch).loss:.4f}")


def _rows(tensors: dict[str, torch.Tensor], ranks: Ranks, group: int) -> PatchBatch | None:
    rows = ranks.share_of(len(tensors["patches"]), group)
    metadata, metadata_mask, patches, element_mask = (tensors[name][rows] for name in TENSORS)
    return PatchBatch(metadata, metadata_mask, patches, element_mask) if len(patches) else None


def _find(path: Path) -> Path:
    if ((folder := path.parent if path.is_file() else path) / BATCH).exists():
        return folder
    if not (found := list(path.glob(f"failures/*/{BATCH}"))):
        raise RffmError(f"{path} is no failure artifact, and no run that has left one")
    return max(found, key=lambda file: (file.stat().st_mtime_ns, file)).parent
