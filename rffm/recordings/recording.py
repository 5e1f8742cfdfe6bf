"""One channel of samples on disk, and what is known of it."""

import contextlib
import dataclasses
import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from operator import index
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from rffm.errors import RecordingError
from rffm.recordings.datatype import GIVEN, Datatype
from rffm.recordings.storage import Mapped, Piece, Storage, opened

T = TypeVar("T", bound=Hashable)
BLOCK_SAMPLES = 1 << 18


class RecordingWarning(UserWarning):
    """A file was read, but something in it deserves a look."""


class Capture(NamedTuple):
    """A stretch of samples without a retune."""

    start: int
    length: int
    center_frequency: float | None = None


def capture_at(captures: Sequence[Capture], sample: int) -> Capture:
    return captures[bisect_right(captures, sample, key=lambda capture: capture.start) - 1]


class Annotation(NamedTuple):
    start: int
    length: int
    label: str | None = None
    bandwidth: float | None = None
    fields: tuple[tuple[str, str | float], ...] = ()  # its other keys and values, such as ("rffm:snr_db", 10.0)
    frequency: float | None = None  # midway between its edges


class Origins(NamedTuple):
    """Where each value came from, in words, such as "file name"; None where it is unknown."""

    datatype: str
    sample_rate: str | None = None
    center_frequency: str | None = None


@dataclass(frozen=True, eq=False)
class Examples:
    """Labelled examples that lie end to end: example i starts at sample i * length."""

    length: int
    classes: tuple[str, ...]
    labels: np.ndarray  # (N,) int64, into classes
    snr: np.ndarray  # (N,) float32, in dB. Nominal: the generator's setting; NaN where unknown
    source: str | None = None  # the array or table that the labels came from
    splits: np.ndarray | None = None  # (N,) such as "train", where that table has such a column
    sample_rate: float | None = None  # likewise


@dataclass(frozen=True, eq=False)
class Recording:
    """Frequencies are in Hz, and None where unknown."""

    path: Path  # of the file that holds the samples
    format: str
    datatype: Datatype
    storage: Storage = dataclasses.field(repr=False)
    captures: tuple[Capture, ...]
    origins: Origins
    sample_rate: float | None = None
    bandwidth: float | None = None
    annotations: tuple[Annotation, ...] = ()
    examples: Examples | None = None
    datetimes: dict[int, str] = dataclasses.field(default_factory=dict)  # SigMF's core:datetime, by capture start
    member: str | None = None  # its name in an archive, or its MATLAB variable
    channel: int | None = None  # None where the file has only one
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return self._length

    def __str__(self) -> str:
        return f"{self.path}{self.part and f' [{self.part}]'}"

    @cached_property
    def _length(self) -> int:
        return self.captures[-1].start + self.captures[-1].length

    @property
    def part(self) -> str:
        """Which of its file's recordings this is, in words."""
        return ", ".join(filter(None, (self.member, None if self.channel is None else f"channel {self.channel}")))

    @property
    def name(self) -> str:
        """Its file's name, and its part."""
        return f"{self.path.name} {self.part}".strip()

    @cached_property
    def group(self) -> tuple[int, int, str]:
        """Equal for recordings that may hold the same signal, and so belong on one side of a split."""
        # An archive's members are captures of their own, but the arrays of a file are often computed from each other.
        status = self.path.stat()
        return status.st_dev, status.st_ino, self.member or "" if self.format == "SigMF" else ""

    @property
    def center_frequency(self) -> float | None:
        """The center frequency of the first capture."""
        return self.captures[0].center_frequency

    @property
    def retunes(self) -> list[int]:
        """The samples at which the center frequency changes."""
        return [b.start for a, b in pairwise(self.captures) if a.center_frequency != b.center_frequency]

    def stored(self, start: int, count: int) -> np.ndarray:
        """Return I and Q as stored, (count, 2) of `datatype.component`: a read-only view, where the layout allows one.

        A view keeps its file open, so copy what you keep. Floats are not checked.
        """
        start, end = self._span(start, count)
        if isinstance(self.storage, Mapped) and len(self.storage.runs) == 1:
            with contextlib.suppress(OSError, ValueError, TypeError):  # no room for a map, or the copy names the cause
                return opened(self.storage.map)[start:end]
        return self._copy(start, end - start)

    def copy_stored(self, out: np.ndarray, start: int) -> np.ndarray:
        """Fill and return `out`, a contiguous (count, 2) array of `datatype.component`. No memory map is made."""
        start, _ = self._span(start, len(out))
        try:
            self.storage.read_into(out, start)
        except (OSError, EOFError, ValueError, KeyError) as error:
            raise RecordingError(f"{self}: it is damaged, or has changed since it was opened: {error}") from error
        return out

    def copy_pieces(self, out: np.ndarray, pieces: Sequence[Piece]) -> None:
        """Do `copy_stored(out[low:high], start)` for each piece, at half the cost where they are short."""
        if not (isinstance(self.storage, Mapped) and self.storage.read_pieces(out, pieces)):
            for start, low, high in pieces:
                self.copy_stored(out[low:high], start)

    def read(self, start: int = 0, count: int | None = None) -> np.ndarray:
        """Return `count` samples as complex64, or all from `start` on."""
        start, end = self._span(start, count)
        samples = self.datatype.decode(self._copy(start, end - start))
        if self.datatype.component.kind == "f" and not (finite := np.isfinite(samples)).all():
            raise RecordingError(
                f"{self}: sample {start + int(finite.argmin()):,} is NaN or infinite. If it is really "
                f"{self.datatype.name}, cut the bad samples out; if not, give the right datatype"
            )
        return samples

    def blocks(self, size: int = BLOCK_SAMPLES) -> Iterator[np.ndarray]:
        """Yield all the samples as stored, `size` at a time."""
        return (self._copy(start, min(size, len(self) - start)) for start in range(0, len(self), size))

    def stretches(self, samples: int, count: int) -> Iterator[np.ndarray]:
        """Yield `count` evenly spaced stretches of stored samples, from start to end, with `samples` in all."""
        length = -(-min(samples, len(self)) // count)
        return (self._copy(i * (len(self) - length) // (count - 1), length) for i in range(count))

    def check_finite(self) -> None:
        """Read all the samples, if they are floats, and raise at the first NaN or infinity."""
        for start in range(0, len(self), BLOCK_SAMPLES) if self.datatype.component.kind == "f" else ():
            self.read(start, min(BLOCK_SAMPLES, len(self) - start))

    def _copy(self, start: int, count: int) -> np.ndarray:
        return self.copy_stored(np.empty((count, 2), self.datatype.component), start)

    def _span(self, start: int, count: int | None) -> tuple[int, int]:
        try:
            start = index(start)  # a Python int, which cannot overflow as NumPy's do
            end = self._length if count is None else start + index(count)
        except TypeError as error:
            raise RecordingError(f"{self}: start and count must be integers, not {start!r} and {count!r}") from error
        if not 0 <= start <= end <= self._length:
            raise RecordingError(f"{self}: samples {start:,} to {end:,} are not among its {self._length:,}")
        return start, end

    def with_metadata(
        self,
        sample_rate: float | None = None,
        center_frequency: float | None = None,
        bandwidth: float | None = None,
        origin: str = GIVEN,
        replace: bool = True,
    ) -> "Recording":
        """Return a copy with the values that are not None. Unless `replace`, they only fill in what is unknown."""
        for name, value in ("sample_rate", sample_rate), ("bandwidth", bandwidth):
            if value is not None and not 0 < value < math.inf:
                raise RecordingError(f"{self}: {name} must be a positive number of Hz, not {value}")
        if center_frequency is not None and not math.isfinite(center_frequency):
            raise RecordingError(f"{self}: center_frequency must be a number of Hz, not {center_frequency}")
        new = self
        if sample_rate and (replace or not self.sample_rate):
            new = dataclasses.replace(new, sample_rate=sample_rate, origins=new.origins._replace(sample_rate=origin))
        if bandwidth and (replace or not self.bandwidth):
            new = dataclasses.replace(new, bandwidth=bandwidth)
        if center_frequency is not None:
            captures = tuple(
                x._replace(center_frequency=center_frequency) if replace or x.center_frequency is None else x
                for x in self.captures
            )
            source = origin if replace else self.origins.center_frequency or origin
            new = dataclasses.replace(new, captures=captures, origins=new.origins._replace(center_frequency=source))
        return new


def short_names(items: Iterable[T]) -> dict[T, str]:
    """Return a name for each recording or path: its file's, after as few folders as tell it from the others.

    An item may also be the text of a recording, as in a Dataset's file column.
    """
    names: dict[T, str] = {}
    # A slash within brackets belongs to the name of an archive's member.
    parts = {item: re.split(r"/(?![^[]*\]$)", str(item)) for item in items}
    distinct, depth = set(map(tuple, parts.values())), 0
    while len(names) < len(parts):
        depth += 1
        counts = Counter(words[-depth:] for words in distinct)
        for item, words in parts.items():
            if counts[tuple(words[-depth:])] == 1:
                names.setdefault(item, "/".join(words[-depth:]))
    return {item: names[item] for item in parts}


def file_stems(recordings: Iterable[Recording]) -> dict[Recording, str]:
    """Return the short names in a form that can start the name of a new file: without extension or separators."""
    recordings = list(recordings)
    folders = short_names(recording.path.with_suffix("") for recording in recordings)
    stems = {}
    for recording in recordings:
        stem = folders[recording.path.with_suffix("")]
        words = [word for word in dict.fromkeys(recording.part.split("/")) if word not in ("", recording.path.stem)]
        stems[recording] = re.sub(r"[^\w-]+", "_", " ".join([stem, *words])).encode()[-200:].decode(errors="ignore")
    return stems
