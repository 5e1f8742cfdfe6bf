"""The table of segments, and the windows that are cut from it. Training and inference both start here."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rffm.recordings import Recording


@dataclass(frozen=True, eq=False)
class Segments:
    """Row i is `length[i]` samples of `recordings[source[i]]` from `start[i]` on. A window is a short segment."""

    recordings: Sequence[Recording]
    source: np.ndarray
    start: np.ndarray
    length: np.ndarray
    channel: np.ndarray | None = None  # of windows that are tuned, filtered or resampled: see channels.py

    @classmethod
    def of(cls, recordings: Sequence[Recording]) -> "Segments":
        """Return a row for each capture between retunes, and for each example of a data set, in order."""
        starts = [
            np.arange(0, len(x), x.examples.length) if x.examples else [capture.start for capture in x.captures]
            for x in recordings
        ]
        counts = np.array([*map(len, starts)])
        start = np.concatenate(starts)
        end = np.roll(start, -1)
        end[counts.cumsum() - 1] = [*map(len, recordings)]
        return cls(recordings, _expand(counts)[0], start, end - start)

    @classmethod
    def concat(cls, parts: Sequence["Segments"]) -> "Segments":
        """Return the rows of all the tables, which may be of different recordings."""
        numbers: dict[Recording, int] = {}
        columns, width = [], max((part.channel.shape[1] for part in parts if part.channel is not None), default=0)
        for part in parts:
            renumbered = np.array([numbers.setdefault(recording, len(numbers)) for recording in part.recordings])
            channel = np.zeros((len(part), width)) if width and part.channel is None else part.channel
            columns.append(replace(part, source=renumbered[part.source], channel=channel).columns)
        return cls(tuple(numbers), *map(np.concatenate, zip(*columns, strict=True)))

    @property
    def columns(self) -> tuple[np.ndarray, ...]:
        return self.source, self.start, self.length, *(() if self.channel is None else (self.channel,))

    @property
    def end(self) -> np.ndarray:
        return self.start + self.length

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, rows: Any) -> "Segments":
        """Return the rows of a slice, a mask or an array of positions."""
        return self.map(lambda column: column[rows])

    def __iter__(self) -> Iterator[tuple[Recording, int, int]]:
        """Yield each row's recording, start and length."""
        recordings = map(self.recordings.__getitem__, self.source.tolist())
        return zip(recordings, self.start.tolist(), self.length.tolist(), strict=True)

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Segments":
        """Return the table with `function` applied to each column."""
        return Segments(self.recordings, *map(function, self.columns))

    def each(self, value: Callable[[Recording], Any], dtype: Any = None) -> np.ndarray:
        """Return a column with the value of each row's recording."""
        return np.array([*map(value, self.recordings)], dtype)[self.source]

    def clipped(self, low: np.ndarray | int, high: np.ndarray | int) -> "Segments":
        """Return each row's part from sample `low` up to `high`, which may have a length of 0."""
        start = np.maximum(self.start, low)
        return replace(self, start=start, length=np.maximum(np.minimum(self.end, high) - start, 0))

    def within(self, others: "Segments") -> tuple["Segments", np.ndarray]:
        """Return the pieces of these rows that lie in `others`, and the row that each piece is from.

        `others` are of the same recordings and in order, and do not overlap.
        """
        offsets = np.array([0, *itertools.accumulate(map(len, self.recordings))])  # with the recordings end to end
        mine, theirs = offsets[self.source], offsets[others.source]
        first = np.searchsorted(theirs + others.end, mine + self.start, side="right")
        rows, nth = _expand(np.searchsorted(theirs + others.start, mine + self.end) - first)
        holders = others[first[rows] + nth]
        return self[rows].clipped(holders.start, holders.end), rows

    def windows(self, size: int, positions: np.ndarray) -> "Segments":
        """Return a window in each row, at a position in [0, 1). A row that is shorter than `size` is taken whole."""
        length = np.minimum(self.length, size)
        offsets = (positions * (self.length - length + 1)).astype(np.int64)
        return replace(self, start=self.start + offsets, length=length)


class Sliding:
    """The windows of `size` samples that lie `hop` apart in each segment. They are made only when they are asked for.

    By default they tile it. With `to_end`, a last window lies against the segment's end, so that no sample is unseen.
    A segment that is shorter than `size` has none. Each segment may have a `size` of its own.
    """

    def __init__(
        self, segments: Segments, size: int | np.ndarray, hop: int | None = None, to_end: bool = False
    ) -> None:
        self.size, self.hop = (np.broadcast_to(x, len(segments)) for x in (size, hop or size))
        self.segments, room = segments, segments.length - size
        self.counts = np.where(room < 0, 0, (room + to_end * (self.hop - 1)) // self.hop + 1)  # of each segment
        self._firsts = np.r_[0, self.counts.cumsum()]

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, numbers: slice) -> tuple[Segments, np.ndarray]:
        """Return these windows, and the row of the segment that each lies in."""
        wanted = np.arange(*numbers.indices(len(self)))
        rows = np.searchsorted(self._firsts, wanted, side="right") - 1
        held, length = self.segments[rows], self.size[rows]
        offsets = np.minimum((wanted - self._firsts[rows]) * self.hop[rows], held.length - length)
        return replace(held, start=held.start + offsets, length=length), rows

    def batches(self, count: int) -> Iterator[tuple[Segments, np.ndarray]]:
        """Yield all the windows, `count` at a time."""
        return (self[first : first + count] for first in range(0, len(self), count))


def scrambled(draws: np.ndarray, attempt: np.ndarray | int) -> np.ndarray:
    """Return fresh uniform draws for an attempt from 1 up, which depend only on the given ones."""
    bits = ((draws * 2.0**53).astype(np.uint64) << np.uint64(11)) + np.asarray(attempt, np.uint64)
    for multiplier in 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:
        bits = (bits ^ bits >> np.uint64(30)) * np.uint64(multiplier)
    return (bits >> np.uint64(11)) / 2.0**53


def _expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each position as many times as its count, and a number from 0 for each repeat."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
