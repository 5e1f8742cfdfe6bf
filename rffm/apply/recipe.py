"""The recipe of `finetune` and `train-classifier`: what `auto` stands for, and how their batches are drawn."""

import hashlib
import math
from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rffm.apply.calibration import Calibration, Views, calibrate
from rffm.apply.classifier import Classifier, WithEmbedding
from rffm.batch import PREFIX_LENGTH, LabelledBatch
from rffm.config import Config, ModelConfig, validate
from rffm.config.impairments import Impairments, Range
from rffm.config.schema import ClassifierConfig, Machine
from rffm.data.channels import MOST_WINDOWS, evenly
from rffm.data.columns import CLIP, ORIGIN, RECORDING, TRANSMISSION
from rffm.data.dataset import Dataset
from rffm.data.encoder import Encoder
from rffm.data.transmissions import jittered, read_with_noise, windows_of
from rffm.nn.model.base import Model, examples_at_once, infer
from rffm.signals import impair

FEWEST_STEPS, FEWEST_EPOCHS = 1000, 10
BATCH_SIZES = 24, 512
WARMUP_FRACTION = 0.1
BACKBONE_RATE, PROBE_RATE = 1.5e-3, 1e-2  # learning rates. An architecture has its own
GENTLE_STEPS, GENTLE_RATE = 250, 5e-4
MOST_HELD_OUT = 0.4  # of a class's windows
SAMPLED_ROWS = 1000
FEWEST_PER_RANK = 12  # examples, since each rank's BatchNorm sees only its own
FEWEST_FOR_NORM = 6  # examples at once. With fewer, BatchNorm does better on fixed statistics
STATISTICS_PAIRS = 64  # of examples. A pair fits in memory, and gives an unbiased variance
JUDGED_TRANSMISSIONS = 100  # of training, and of those held out
CALIBRATION_SNRS = 22.0, 12.0  # dB: the threshold allows for a receiver that hears less well than those of training


def run_config(
    config: ClassifierConfig, classifier: Classifier, examples: int, gentle: bool = False, ranks: int = 1
) -> Config:
    """Return the settings of the run: AdamW, with a linear warm-up and then a linear decay.

    A `gentle` run starts from a classifier that is already good, and is shorter and slower.
    """
    size, steps, rate = config.data.batch_size, config.train.steps, config.optimizer.learning_rate
    if size == "auto":
        size = min(max(examples * FEWEST_EPOCHS // FEWEST_STEPS, BATCH_SIZES[0]), BATCH_SIZES[1])
    if steps == "auto":
        steps = max(GENTLE_STEPS if gentle else FEWEST_STEPS, FEWEST_EPOCHS * examples // size)
    if config.data.batch_size == "auto":  # after the steps, which must not change when a run resumes on other ranks
        size = max(size, FEWEST_PER_RANK * ranks)
    backbone = classifier.card.architecture if isinstance(classifier.card.architecture, ModelConfig) else None
    if rate == "auto" and gentle:
        rate = GENTLE_RATE
    elif rate == "auto" and isinstance(classifier.head, Model):
        rate = classifier.head.learning_rate
    elif rate == "auto":
        rate = PROBE_RATE if classifier.is_frozen else BACKBONE_RATE
    patches = max(2, math.ceil(classifier.input_samples / (backbone or ModelConfig()).patch_size))
    machine = config.model_dump(include=set(Machine.model_fields))
    if config.compile == "auto" and any(isinstance(module, nn.RNNBase) for module in classifier.modules()):
        machine["compile"] = False  # torch.compile does not trace them
    schedule = {"steps": steps, "warmup_steps": round(WARMUP_FRACTION * steps), "decay_share": 1 - WARMUP_FRACTION}
    return validate(
        {
            **machine,
            "model": backbone or {},
            "objective": {"name": config.task},
            "optimizer": config.optimizer.model_dump() | {"learning_rate": rate},
            "data": {"batch_size": size, "patches": patches},
            "train": schedule
            | {"micro_batch_tokens": config.train.micro_batch_tokens, "keep_checkpoints": 1, "tensorboard": False},
        }
    )


class BalancedBatches:
    """Draws a class, each as often as any other, and then one of its windows."""

    def __init__(self, data: Dataset, le: Encoder, targets: Tensor, config: Config, snr_db: Range = None) -> None:
        """The windows of transmissions get their noise here, at `snr_db`, because it has to pass their filters."""
        self.data, self.targets, self.config, self.snr_db = data, targets, config, snr_db
        self._size = data.input_samples
        self._rows = np.argsort(labels := data.labels(le), kind="stable")
        _, self._firsts, self._counts = np.unique(labels[self._rows], return_index=True, return_counts=True)
        self.positions = PREFIX_LENGTH + config.data.patches

    def over(self, steps: range, device: torch.device, examples: slice) -> Generator[LabelledBatch, None, None]:
        for step in steps:
            generator, size = np.random.default_rng([self.config.seed, step]), self.config.data.batch_size
            classes = generator.integers(len(self._counts), size=size)
            rows = self._rows[self._firsts[classes] + generator.integers(self._counts[classes])][examples]
            seeds = generator.integers(2**53, size=size)[examples]
            x = self.signals(rows, seeds)
            yield LabelledBatch(x, self.targets[rows], torch.from_numpy(seeds), self.positions).to(device)

    def signals(self, rows: np.ndarray, seeds: np.ndarray) -> Tensor:
        if not self.snr_db:
            return self.data.signals(rows)
        windows, snr_db = jittered(windows_of(self.data)[rows], seeds), np.interp(seeds, (0, 2**53), self.snr_db)
        return torch.from_numpy(read_with_noise(windows, self._size, seeds, snr_db, (seeds >> 36) % 2 == 0))

    def digest(self) -> str:
        """Return a hash of the targets, of where the windows lie, and of the samples of some."""
        origins = self.data.df.filter(ORIGIN).astype(str).to_numpy(str)
        parts = self.targets.numpy(), self._rows, origins, self.data.signals(sampled_rows(self.data)).numpy()
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()


def hold_out(data: Dataset, le: Encoder, fraction: float, seed: int) -> tuple[Dataset, Dataset | None]:
    """Return the windows to train on and those to validate on. A class that cannot spare a recording keeps it."""
    counts = np.bincount(data.labels(le), minlength=len(le))
    if not fraction or counts.max() < 2:
        return data, None
    training, validation = data.split(fraction, le.label_name, seed=seed)
    labels = validation.labels(le)
    needed = (np.bincount(labels, minlength=len(le)) > max(MOST_HELD_OUT, 2 * fraction) * counts)[labels]
    if needed.all():
        return data, None
    return (
        (training + validation.select(needed), validation.select(~needed)) if needed.any() else (training, validation)
    )


def calibrated(
    classifier: Classifier, batches: BalancedBatches, validation: Dataset | None, config: ClassifierConfig
) -> Calibration:
    """Return the calibration from samples of the training and the held-out data, as they are and in more noise."""
    model, le, random = WithEmbedding(classifier), classifier.encoder, np.random.default_rng(config.seed)
    clearer, fainter = ([snr_db] if config.data.augment.snr_db else [] for snr_db in CALIBRATION_SNRS)

    def heard(data: Dataset, rows: np.ndarray, snr_db: Any) -> Tensor:
        seeds = random.integers(2**53, size=len(rows))
        if snr_db is None:
            return data.signals(rows)
        if not batches.snr_db:
            impairments = config.data.augment if snr_db == "augmented" else Impairments(snr_db=snr_db)
            return impair(data.signals(rows)[:, 0], torch.from_numpy(seeds), impairments)[:, None]
        if snr_db == "augmented":
            return batches.signals(rows, seeds)
        levels, gated = np.full(len(rows), snr_db), np.full(len(rows), snr_db in clearer)
        return torch.from_numpy(read_with_noise(windows_of(data)[rows], model.input_samples, seeds, levels, gated))

    def views(data: Dataset, rows: np.ndarray, groups: np.ndarray, snrs: list[Any]) -> Views:
        parts = np.split(rows, range(count := examples_at_once(model), len(rows), count))
        x = (heard(data, part, snr_db) for snr_db in snrs for part in parts)
        outputs = torch.cat([outputs for _, outputs in infer(model, enumerate(x))])
        groups = np.concatenate([groups + view * (groups.max() + 1) for view in range(len(snrs))])
        labels = np.tile(data.labels(le)[rows], len(snrs))
        return Views(outputs[:, : len(le)], outputs[:, len(le) :], torch.from_numpy(groups), torch.from_numpy(labels))

    known = views(batches.data, *_judged(batches.data, le, random), [None, "augmented", *fainter])
    rows, groups = _judged(data := validation or batches.data, le, random)
    clips = data.df.iloc[rows].filter([RECORDING, CLIP])
    units = len(clips.drop_duplicates()) if clips.size else len(rows)
    return calibrate(known, views(data, rows, groups, [None, *clearer, *fainter]), units, not validation)


def _judged(data: Dataset, le: Encoder, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of a sample of each class's transmissions, or else of its windows, and the group of each."""
    labels, pooled = data.labels(le), TRANSMISSION in data.df
    units = data.df[TRANSMISSION].to_numpy() if pooled else np.arange(len(data))
    each, groups = max((JUDGED_TRANSMISSIONS if pooled else SAMPLED_ROWS) // len(le), 4), []
    for label in np.unique(labels):
        for unit in random.permutation(np.unique(units[labels == label]))[:each]:
            rows = np.flatnonzero(units == unit) if pooled else np.array([unit])
            rows = rows[np.argsort(windows_of(data).start[rows])] if pooled else rows
            groups.append(rows[evenly(len(rows), MOST_WINDOWS)])
    return np.concatenate(groups), np.repeat(np.arange(len(groups)), [*map(len, groups)])


@torch.no_grad()
def fix_statistics(task: nn.Module, batches: BalancedBatches, device: torch.device) -> None:
    """Give each BatchNorm1d the statistics of a sample, and keep them throughout training.

    This is for ranks or micro-batches of a few examples, whose own statistics would cost much of the accuracy.
    """
    norms = {x: x.momentum for x in task.modules() if isinstance(x, nn.BatchNorm1d) and x.training}
    for count, batch in enumerate(batches.over(range(STATISTICS_PAIRS), device, slice(2)), 1):
        for norm in norms:
            norm.momentum = 1 / count  # a plain mean
        task(batch)
    for norm, momentum in norms.items():
        norm.eval().momentum = momentum


def saved_bytes(classifier: Classifier) -> int:
    """Return what one window's forward pass keeps for backward."""
    sizes: list[int] = []
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), lambda x: x):
        classifier.eval()(torch.ones(16, 1, 2, classifier.input_samples))
    return (sum(sizes) - sum(x.nbytes for x in classifier.parameters())) // 16


def sampled_rows(data: Dataset) -> np.ndarray:
    return np.linspace(0, len(data) - 1, min(len(data), SAMPLED_ROWS)).astype(np.int64)
