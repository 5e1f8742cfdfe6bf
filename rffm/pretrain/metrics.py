"""What a run measures of itself: its throughput, and the rows of `metrics.jsonl` with their copy for TensorBoard."""

import importlib.util
import json
import os
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json  # four times as quick as json.loads

from rffm.batch import PatchBatch
from rffm.config import TrainConfig
from rffm.errors import ConfigError, RffmError
from rffm.files import writing
from rffm.models import Qwen3CausalIQ, TinyCausalIQ
from rffm.pretrain.trainer import Trainer
from rffm.runtime import sizes_of

Row = dict[str, Any]
METRICS = "metrics.jsonl"
STEPS_BETWEEN_READINGS = 10


class Meter:
    """Throughput over all ranks, from counts on the host.

    A token costs 6 FLOP for each weight of a matrix, and 12 for each query element and each token up to it.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, sizes = trainer, sizes_of(trainer.config)
        self._per_token = 6 * sum(x.numel() for x in trainer.task.parameters() if x.dim() > 1)
        attends = isinstance(trainer.task.model, Qwen3CausalIQ | TinyCausalIQ)
        self._per_pair = 12 * attends * trainer.config.model.layers * sizes.query_heads * sizes.head_width
        self._counts, self._first_step = Counter[str](), trainer.done + 1
        self._start = self._lap = self._read()
        self._overall: dict[str, float] = {}  # since the first step, which compiles

    def __str__(self) -> str:
        units = {"tokens": "tokens", "samples": "samples", "flops": "FLOP"}
        return "  ".join(f"{_short(self._overall[key])} {units[key]}/s" for key in units if key in self._overall)

    def count(self, lap: bool) -> Row:
        """Count the step just read. A lap returns the rates since the last lap. All ranks call it together."""
        batch, done = self._trainer.batch, self._trainer.done
        self._counts["samples"] += batch.valid_samples if batch else 0
        if isinstance(batch, PatchBatch):
            tokens = batch.valid_tokens
            flops_per_token = self._per_token + self._per_pair * tokens // len(batch) // 2
            self._counts.update(tokens=tokens, flops=tokens * flops_per_token)
        first = done == self._first_step
        if not (lap or first or done % STEPS_BETWEEN_READINGS == 0):
            return {}
        now, before = self._read(), self._lap
        self._overall = _rates(now, self._start)
        self._start, self._lap = now if first else self._start, now if lap else before
        return {f"{key}_per_second": float(f"{rate:.4g}") for key, rate in _rates(now, before).items()}

    def _read(self) -> dict[str, float]:
        counts = sum(self._trainer.ranks.gather(self._counts), Counter[str]())
        return {"seconds": time.perf_counter(), "steps": self._trainer.done, **counts}


def _rates(now: dict[str, float], then: dict[str, float]) -> dict[str, float]:
    seconds = max(1e-9, now["seconds"] - then["seconds"])
    return {key: (count - then.get(key, 0)) / seconds for key, count in now.items() if key != "seconds"}


def _short(value: float) -> str:
    for prefix in "", "k", "M", "G", "T":
        if value < 999.5:
            return f"{value:.3g}{prefix}"
        value /= 1000
    return f"{value:.3g}P"


def read_metrics(run: Path) -> Iterator[Row]:
    """Yield the complete rows. A kill or a full disk may have cut the last one short."""
    return (row for row, _ in _rows(run / METRICS))


def _rows(path: Path) -> Iterator[tuple[Row, int]]:
    """Yield each row with the byte at which it ends."""
    end = 0
    try:
        with path.open("rb") as file:
            for line in file:
                end += len(line)
                try:
                    row = from_json(line)
                except ValueError:
                    continue
                if isinstance(row, dict) and isinstance(row.get("step"), int) and line.endswith(b"\n"):
                    yield row, end
    except OSError as error:
        raise RffmError(f"{path} could not be read: {error.strerror}") from error


def wants_tensorboard(train: TrainConfig) -> bool:
    installed = importlib.util.find_spec("tensorboard") is not None
    if train.tensorboard is True and not installed:
        raise ConfigError("train.tensorboard: it is not installed; run pip install tensorboard")
    return installed and train.tensorboard is not False


class Metrics:
    """Opening it drops the rows after `step`, which the run is about to write again."""

    def __init__(self, run: Path, step: int, tensorboard: bool) -> None:
        self.path, self._first_step, kept = run / METRICS, step + 1, 0
        self._events = run / "tensorboard" if tensorboard else None
        self._writer: Any = None  # made for the first row, so that a finished run is left alone
        self.validations: dict[int, Row] = {}
        for row, end in _rows(self.path):
            if row["step"] > step:
                break
            self._note(row)
            kept = end
        if kept < self.path.stat().st_size:
            os.truncate(self.path, kept)

    def log(self, row: Row) -> None:
        with writing(self.path), self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        self._note(row)
        if self._events:
            from torch.utils.tensorboard import SummaryWriter

            with writing(self._events):
                self._writer = self._writer or SummaryWriter(self._events, purge_step=self._first_step)
                for tag, value in row.items():
                    if value is not None and tag not in ("step", "time", "validation_set"):
                        self._writer.add_scalar(tag, value, row["step"])
                self._writer.flush()  # or a kill would lose rows

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _note(self, row: Row) -> None:
        if "validation_loss" in row:
            self.validations[row["step"]] = row
