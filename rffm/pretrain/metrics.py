"""`metrics.jsonl`, and its copy for TensorBoard."""

import importlib.util
import io
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json  # four times as quick as json.loads

from rffm.config import TrainConfig
from rffm.errors import ConfigError, RffmError
from rffm.files import writing

Row = dict[str, Any]
METRICS = "metrics.jsonl"


def read_metrics(run: Path) -> Iterator[Row]:
    """The whole rows. A kill or a full disk may have torn the last."""
    return (row for row, _ in _rows(run / METRICS))


def _rows(path: Path) -> Iterator[tuple[Row, int]]:
    """Each with the byte at which it ends."""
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
        self._events = run / "tensorboard" / f"events.out.tfevents.{time.time():.6f}.rffm" if tensorboard else None
        self.validations: dict[int, Row] = {}
        for row, end in _rows(self.path):
            if row["step"] > step:
                break
            self._note(row)
            kept = end
        if kept < self.path.stat().st_size:
            os.truncate(self.path, kept)

    def log(self, row: Row) -> None:
        _append(self.path, f"{json.dumps(row)}\n".encode())
        self._note(row)
        if self._events:
            _append(self._events, _records(row, None if self._events.exists() else self._first_step))

    def _note(self, row: Row) -> None:
        if "validation_loss" in row:
            self.validations[row["step"]] = row


def _records(row: Row, first_step: int | None) -> bytes:
    """Without SummaryWriter, whose thread would hold rows back from a kill and hide a full disk."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
    from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

    values = [
        {"tag": tag, "simple_value": x} for tag, x in row.items() if tag not in ("step", "time", "validation_set")
    ]
    events = [Event(step=row["step"], summary={"value": values})]
    if first_step:  # a new file, as under `purge_step`: TensorBoard forgets what earlier ones have from that step on
        events[:0] = (
            Event(file_version="brain.Event:2"),
            Event(step=first_step, session_log={"status": SessionLog.START}),
        )
    writer = RecordWriter(records := io.BytesIO())
    for event in events:
        event.wall_time = time.time()
        writer.write(event.SerializeToString())
    return records.getvalue()


def _append(path: Path, data: bytes) -> None:
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(data)
