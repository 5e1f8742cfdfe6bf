"""Samples on disk, read through a memory map."""

import functools
from bisect import bisect_right
from dataclasses import dataclass
from operator import attrgetter, index
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rffm.errors import RecordingError
from rffm.recordings.datatype import Datatype

OPEN_FILES = 128  # each map holds a file descriptor, and macOS allows 256


class Capture(NamedTuple):
    """A stretch of samples without a retune."""

    start: int
    length: int
    byte_offset: int
    center_frequency: float | None


@dataclass(frozen=True, eq=False)
class Recording:
    """Frequencies are in Hz, and None where unknown."""

    path: Path  # of the file that holds the samples
    datatype: Datatype
    captures: tuple[Capture, ...]
    sample_rate: float | None = None
    bandwidth: float | None = None

    def __len__(self) -> int:
        return self.captures[-1].start + self.captures[-1].length

    @property
    def center_frequency(self) -> float | None:
        """The first capture's."""
        return self.captures[0].center_frequency

    def read(self, start: int = 0, count: int | None = None) -> np.ndarray:
        """`count` samples as complex64, or all from `start` on."""
        try:
            start = index(start)  # a Python int, which cannot overflow as NumPy's do
            end = len(self) if count is None else start + index(count)
        except TypeError as error:
            raise RecordingError(
                f"{self.path}: start and count must be integers, not {start!r} and {count!r}"
            ) from error
        if not 0 <= start <= end <= len(self):
            raise RecordingError(f"{self.path}: samples {start:,} to {end:,} are not among its {len(self):,}")
        first, last = (bisect_right(self.captures, at, key=attrgetter("start")) for at in (start, max(start, end - 1)))
        parts = [self._stored(capture, start, end) for capture in self.captures[first - 1 : last]]
        samples = self.datatype.decode(parts[0] if len(parts) == 1 else np.concatenate(parts))
        if self.datatype.component.kind == "f" and not (finite := np.isfinite(samples)).all():
            at = start + finite.argmin()
            raise RecordingError(f"{self.path}: sample {at:,} is NaN or infinite. Is it really {self.datatype.name}?")
        return samples

    def _stored(self, capture: Capture, start: int, end: int) -> np.ndarray:
        low, high = max(start - capture.start, 0), min(end - capture.start, capture.length)
        size = self.datatype.sample_bytes
        return _map(self)[capture.byte_offset + low * size : capture.byte_offset + high * size]


@functools.lru_cache(maxsize=OPEN_FILES)
def _map(recording: Recording) -> np.ndarray:
    last = recording.captures[-1]
    size = last.byte_offset + last.length * recording.datatype.sample_bytes
    try:
        return np.asarray(np.memmap(recording.path, np.uint8, "r", shape=size))
    except (OSError, ValueError) as error:
        raise RecordingError(f"{recording.path}: it has changed since it was opened: {error}") from error


def whole_samples(size: int, datatype: Datatype) -> int:
    """How many samples `size` bytes hold."""
    if size <= 0:
        raise RecordingError("it holds no samples")
    if size % datatype.sample_bytes:
        raise RecordingError(
            f"its {size:,} bytes are no whole number of {datatype.name} samples: it is cut short, or of another type"
        )
    return size // datatype.sample_bytes


def data_size(path: Path) -> int:
    """The size of a file of samples. Any bytes would pass for samples, so a failed download is looked for."""
    with path.open("rb") as file:
        head = file.read(256).lstrip().lower()
    if head.startswith((b"<!doctype html", b"<html")):
        raise RecordingError("it is a web page; download the raw file instead")
    if head.startswith(b"version https://git-lfs"):
        raise RecordingError("it is a Git LFS pointer; run `git lfs pull` to fetch the samples")
    return path.stat().st_size
