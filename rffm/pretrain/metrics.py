"""`metrics.jsonl`, and its copy for TensorBoard."""

import contextlib
import importlib.util
import io
import json
import time
from pathlib import Path
from typing import Any

from rffm.checkpoint import atomically
from rffm.config import TrainConfig
from rffm.errors import ConfigError, RffmError

Row = dict[str, Any]
METRICS = "metrics.jsonl"


def read_metrics(run: Path) -> list[Row]:
    """The whole rows. A kill or a full disk may have torn the last."""
    try:
        lines = (run / METRICS).read_bytes().splitlines()
    except OSError as error:
        raise RffmError(f"{run / METRICS} could not be read: {error.strerror}") from error
    rows = []
    for line in lines:
        with contextlib.suppress(ValueError):
            if isinstance(row := json.loads(line), dict) and isinstance(row.get("step"), int):
                rows.append(row)
    return rows


def write_text(path: Path, text: str) -> None:
    with contextlib.suppress(OSError):
        if path.read_bytes() == text.encode():
            return
    with atomically(path) as partial:
        partial.write_bytes(text.encode())


def wants_tensorboard(train: TrainConfig) -> bool:
    installed = importlib.util.find_spec("tensorboard") is not None
    if train.tensorboard is True and not installed:
        raise ConfigError("train.tensorboard: it is not installed; run pip install 'rffm[tensorboard]'")
    return installed and train.tensorboard is not False


class Metrics:
    """Opening it drops the rows after `step`, which the run is about to write again."""

    def __init__(self, run: Path, step: int, tensorboard: bool) -> None:
        self.path, self._tensorboard, self._time = run / METRICS, tensorboard, 0.0
        self._events: Path | None = None
        rows = [row for row in read_metrics(run) if row["step"] <= step]
        self.validations = {row["step"]: row for row in rows if "validation_loss" in row}
        write_text(self.path, "".join(map(_line, rows)))

    def log(self, row: Row) -> None:
        _append(self.path, _line(row).encode())
        if "validation_loss" in row:
            self.validations[row["step"]] = row
        if self._events:
            _append(self._events, self._records([row]))
        elif self._tensorboard:
            self._start_events()

    def _start_events(self) -> None:
        """One new file of all the rows replaces the earlier starts', so that TensorBoard has no step twice either."""
        folder = self.path.parent / "tensorboard"
        for old in folder.glob("events.out.tfevents.*.rffm"):
            old.unlink()
        self._events = folder / f"events.out.tfevents.{time.time():.6f}.rffm"
        with atomically(self._events) as partial:
            partial.write_bytes(self._records(read_metrics(self.path.parent)))

    def _records(self, rows: list[Row]) -> bytes:
        """Without SummaryWriter, whose thread would hold rows back from a kill and hide a full disk."""
        from tensorboard.compat.proto import event_pb2  # type: ignore[import-untyped]
        from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

        writer = RecordWriter(records := io.BytesIO())
        for row in rows:
            self._time = row.get("time", self._time)
            event = event_pb2.Event(step=row["step"], wall_time=self._time)
            for tag, value in row.items():
                if tag not in ("step", "time") and isinstance(value, int | float):
                    event.summary.value.add(tag=tag, simple_value=value)
            writer.write(event.SerializeToString())
        return records.getvalue()


def _line(row: Row) -> str:
    return json.dumps(row) + "\n"


def _append(path: Path, data: bytes) -> None:
    try:
        with path.open("ab") as file:
            file.write(data)
    except OSError as error:
        raise RffmError(f"{path} could not be written: {error.strerror}") from error
