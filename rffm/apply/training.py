"""From labelled recordings to a stored classifier, by the loop that pretraining runs."""

import contextlib
import functools
import hashlib
import json
import shutil
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from rffm.apply.assessment import as_text, score
from rffm.apply.card import Start, card_for, load_windows
from rffm.apply.classifier import Card, Classifier, listed_rates, save_classifier
from rffm.apply.embedder import without_dc
from rffm.apply.probe import fit_head
from rffm.apply.recipe import (
    FEWEST_FOR_NORM,
    BalancedBatches,
    calibrated,
    fix_statistics,
    hold_out,
    run_config,
    saved_bytes,
)
from rffm.batch import micro_batches
from rffm.checkpoint import Checkpoint, checkpoints, open_checkpoint
from rffm.config import registered
from rffm.config.loading import classifier_config
from rffm.config.schema import ClassifierConfig
from rffm.data.columns import FILE, RECORDING
from rffm.data.dataset import Dataset
from rffm.data.encoder import Encoder
from rffm.errors import ConfigError, RffmError, listed, out_of_memory_named
from rffm.files import claim_file, unused
from rffm.nn.eval.evaluation import outputs_on
from rffm.nn.model.factory import architecture_name
from rffm.objectives.downstream import DOWNSTREAM_TASKS, Classification, DownstreamTask
from rffm.pretrain.folder import refuse_if_live
from rffm.pretrain.identity import Data
from rffm.pretrain.ranks import join_ranks
from rffm.pretrain.run import Run
from rffm.pretrain.trainer import Trainer
from rffm.runtime import device_of

Labelled = str | Path | tuple[Dataset, Encoder]

LESS_MEMORY = "lower train.micro_batch_tokens, data.batch_size or data.window"


def finetune(
    run: str | Path,
    labelled: Labelled,
    out: str | Path | None = None,
    overrides: Iterable[str] = (),
    quiet: bool = False,
) -> Classifier:
    """Train a classifier on the backbone of a run or checkpoint.

    With `out` it is also stored in that new file, and the same call resumes after an interruption.
    """
    return _train(open_checkpoint(run), labelled, out, classifier_config(overrides), quiet, run=Path(run).name)


def train_classifier(
    architecture: str,
    labelled: Labelled,
    out: str | Path | None = None,
    overrides: Iterable[str] = (),
    quiet: bool = False,
) -> Classifier:
    """Train a classifier from scratch: `cnn`, `cldnn` or another key of `rffm.ARCHITECTURES`."""
    config = classifier_config(overrides)
    if config.model.freeze:
        raise ConfigError("model.freeze: a new network has nothing worth keeping; that is for `rffm finetune`")
    return _train(architecture_name(architecture).lower(), labelled, out, config, quiet)


def _train(
    start: Start, labelled: Labelled, out: str | Path | None, config: ClassifierConfig, quiet: bool, **origin: str
) -> Classifier:
    ranks, kind = join_ranks(), registered(DOWNSTREAM_TASKS, config.task, "task")
    with ranks.failing_together(), out_of_memory_named(LESS_MEMORY):
        path = None if out is None else claim_file(out) if ranks.rank == 0 else Path(out)
        data, le, facts, silence = (
            (*labelled, {}, None) if isinstance(labelled, tuple) else load_windows(labelled, start, config)
        )
        training, validation = hold_out(data, le, config.data.validation_share, config.seed)
        classifier = _build(start, card_for(start, training, validation, le, config, facts), config)
        classifier.trained_on = _recordings(training)
        snr_db = config.data.augment.snr_db if silence is not None else None
        distinct = len(training) if silence is None else len(training) // 2  # those overlap by half
        closed_form, gentle = _fits_head(start, config)
        gentle = gentle and silence is None  # it leaves embeddings too sensitive to noise to tell unknown transmissions
        settings = run_config(config, classifier, distinct, gentle, ranks.size)
        task = kind(classifier, config if silence is None else _for_transmissions(config))
        if classifier.card.remove_dc:
            task.before_augmentation = functools.partial(without_dc, backend=config.backend)
        batches = BalancedBatches(training, le, kind.targets(training, le), settings, snr_db)
        if isinstance(start, str):  # backward holds gradients of about twice that size too
            task.bytes_per_token = max(1, 3 * saved_bytes(classifier) // batches.positions)
        identity = Data(_digest(start, classifier.card, config, batches), {})
        folder = path and path.with_name(f"{path.name}.training") / identity.digest[:12]
        trainer = Trainer(settings, ranks, lambda _: task.to(device_of(settings)).train())
        run = Run(trainer, batches, identity, folder, quiet, advice=LESS_MEMORY)
        header = _header(classifier, training, validation, settings.data.batch_size, silence)
        if closed_form or gentle:
            fit_head(classifier, task, batches)
            classifier.train().head.eval()  # a batch's own statistics would upset the fit
        elif isinstance(start, Checkpoint) and _examples_at_once(trainer, batches) < FEWEST_FOR_NORM:
            with trainer.seeded(0):
                fix_statistics(task, batches, trainer.device)
        if closed_form:
            run.announce(header | {"head": "fitted in closed form"})
        else:
            run.complete(header, allow=["data.batch_size"])  # auto depends on the ranks

        classifier.zero_grad()
        classifier.eval().load_state_dict(ranks.gather(_statistics(classifier))[0], strict=False)
        if isinstance(task, Classification):
            classifier.calibration = calibrated(classifier, batches, validation, config)
        steps = 0 if closed_form else settings.train.steps
        made = {"steps": steps, "batch_size": settings.data.batch_size, "windows": len(training)}
        scores, report = _score(task, classifier, validation, le) if validation and ranks.rank == 0 else ({}, "")
        classifier.card = classifier.card.model_copy(update={"training": origin | made | scores})
        if path and folder and ranks.rank == 0:
            run.display.say(f"saved {_save(classifier, path, folder)}")
        if report:
            run.display.say(f"validation {report}")
    return classifier


def _examples_at_once(trainer: Trainer, batches: BalancedBatches) -> int:
    """Return the most examples that one rank puts through the network together."""
    rows = -(-batches.config.data.batch_size // trainer.ranks.size)
    return micro_batches(rows, batches.positions, trainer.step.micro_batch_tokens)[0].stop


def _fits_head(start: Start, config: ClassifierConfig) -> tuple[bool, bool]:
    """Return whether a head in closed form is all the training, and whether it is the start of a gentle one.

    A backbone that was not trained on views has too far to go for the second.
    """
    if isinstance(start, str) or not issubclass(DOWNSTREAM_TASKS[config.task], Classification):
        return False, False
    if config.model.freeze:
        return config.train.steps == "auto", False
    return False, config.model.pretrained and start.config.views > 1


def _for_transmissions(config: ClassifierConfig) -> ClassifierConfig:
    """Return the settings for the step: the windows have their noise already, and a roll would undo their alignment."""
    augment = config.data.augment.model_copy(update={"snr_db": None})
    return config.model_copy(update={"data": config.data.model_copy(update={"roll": False, "augment": augment})})


def _build(start: Start, card: Card, config: ClassifierConfig) -> Classifier:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        classifier = Classifier(card, config.backend)
    classifier.precision = config.precision
    if isinstance(start, Checkpoint) and config.model.pretrained:
        start.load_weights(classifier.front.get_submodule("model"), "task.model.")
    if config.model.freeze:
        classifier.freeze()
    return classifier


def _recordings(data: Dataset) -> torch.Tensor:
    """Return the content hashes of the recordings that the rows are from, where they are from files."""
    known: Any = data.df.dropna(subset=FILE)[RECORDING] if {FILE, RECORDING} <= set(data.columns) else []
    return torch.tensor(pd.to_numeric(pd.Series(known), errors="coerce").dropna().unique().astype("int64"))


def _digest(start: Start, card: Card, config: ClassifierConfig, batches: BalancedBatches) -> str:
    """Return a hash of all that decides the result, so that only the same training resumes from a folder."""
    free: dict[str, Any] = {
        "device": True,
        "precision": True,
        "backend": True,
        "compile": True,
        "train": {"micro_batch_tokens"},
    }
    facts = start if isinstance(start, str) else start.checksum, card.model_dump(), config.model_dump(exclude=free)
    return hashlib.sha256(json.dumps([*facts, batches.digest()]).encode()).hexdigest()


def _header(
    classifier: Classifier, training: Dataset, validation: Dataset | None, batch_size: int, silence: float | None
) -> dict[str, str]:
    card = classifier.card
    name = card.architecture if isinstance(card.architecture, str) else card.architecture.name
    return {
        "model": f"{name}, {classifier.n_trainable_parameters:,} parameters to train",
        "classes": listed(card.labels),
        "signal": "the clips are taken as signal throughout"
        if silence is None
        else f"transmissions, each tuned and filtered; {silence:.0%} of the samples are silence, and skipped",
        "training": f"{len(training):,} windows of {card.input_samples:,} samples, in batches of {batch_size}",
        "validation": f"{len(validation):,} windows"
        if validation
        else "none: data.validation_share is 0, or no class can spare a recording",
        "sample rate": listed_rates(card.sample_rates) or "unknown (see --sample-rate), so nothing will be resampled",
        "carrier": "removed" if card.remove_carrier else "left in, so results depend on the receiver's tuning",
        "DC offset": "removed" if card.remove_dc or silence is not None else "left in, since the signals lie at 0 Hz",
    }


def _statistics(classifier: Classifier) -> dict[str, torch.Tensor]:
    """Return BatchNorm's running statistics, which each rank has from its own examples."""
    return {name: x.cpu() for name, x in classifier.named_buffers()}


def _save(classifier: Classifier, path: Path, folder: Path) -> Path:
    """Store the classifier, and then remove its checkpoints. Those of a training with other settings or data stay."""
    if (free := unused(path.parent, path.stem, path.suffix)) != path:
        warnings.warn(f"{path} has appeared since training began, so this classifier goes to {free}", stacklevel=4)
    save_classifier(classifier, free)
    for run in [lock.parent for lock in folder.parent.glob("*/.lock")]:
        with contextlib.suppress(RffmError):
            refuse_if_live(run)
            if run == folder or not checkpoints(run):
                shutil.rmtree(run, ignore_errors=True)
            else:
                advice = f"To resume it, rename {path} and repeat its command. Or else delete it"
                warnings.warn(f"{run} holds a stopped training with other settings or data. {advice}", stacklevel=4)
    with contextlib.suppress(OSError):
        folder.parent.rmdir()
    return free


def _score(
    task: DownstreamTask, classifier: Classifier, validation: Dataset, le: Encoder
) -> tuple[dict[str, float], str]:
    """Return the validation's figure for the card, and its report."""
    if isinstance(task, Classification):
        result = score(classifier, validation)
        return {"validation_accuracy": round(result.mean_accuracy, 4)}, as_text(result, [])
    outputs = torch.cat([outputs for _, outputs in outputs_on(classifier, validation)])
    loss = float(task.loss(outputs, task.targets(validation, le)))
    return {"validation_loss": round(loss, 4)}, f"loss {loss:.4f}, on {len(validation):,} windows"
