"""Where windows come from. A source turns each row of uniform draws into one window."""

import math
from typing import NamedTuple, Protocol

import numpy as np
import torch

from rffm import signals
from rffm.batch import PREFIX_LENGTH
from rffm.recordings import Recording


class Windows(NamedTuple):
    samples: np.ndarray  # (B, S) complex64
    lengths: np.ndarray  # (B,)
    metadata: np.ndarray  # (B, 3) in Hz, NaN where unknown


class Source(Protocol):
    @property
    def draws(self) -> int:
        """How many numbers a window takes."""

    def windows(self, draws: np.ndarray) -> Windows: ...


class Span(NamedTuple):
    """Samples of one recording that a window may lie in. They never include a retune."""

    recording: Recording
    start: int
    length: int
    metadata: tuple[float | None, ...]


class Recorded:
    """Picks a span in proportion to its length, and a start uniformly. A span shorter than a window is taken whole."""

    draws = 2

    def __init__(self, spans: list[Span], size: int) -> None:
        self.spans, self.size = spans, size
        self._ends = np.cumsum([span.length for span in spans])
        self._metadata = np.array([span.metadata for span in spans], np.float64)  # None becomes NaN

    def __str__(self) -> str:
        recordings = len({span.recording for span in self.spans})
        datatypes = ", ".join(sorted({span.recording.datatype.name for span in self.spans}))
        return f"{self._ends[-1]:,} samples of {recordings:,} recording{'s' * (recordings != 1)} ({datatypes})"

    def windows(self, draws: np.ndarray) -> Windows:
        picks = np.searchsorted(self._ends, (draws[:, 0] * self._ends[-1]).astype(np.int64), side="right")
        samples, lengths = np.zeros((len(draws), self.size), np.complex64), np.empty(len(draws), np.int64)
        for row, (pick, position) in enumerate(zip(picks.tolist(), draws[:, 1].tolist(), strict=True)):
            span = self.spans[pick]
            lengths[row] = length = min(self.size, span.length)
            start = span.start + math.floor(position * (span.length - length + 1))
            samples[row, :length] = span.recording.read(start, length)
        return Windows(samples, lengths, self._metadata[picks])


class Generated:
    """Modulated signals without end. They have no sample rate or frequency."""

    def __init__(self, size: int) -> None:
        self.size, self.draws = size, signals.draws_needed(size)

    def __str__(self) -> str:
        return f"generated {', '.join(signals.MODULATIONS)}"

    def windows(self, draws: np.ndarray) -> Windows:
        uniform = torch.from_numpy(draws).float().clamp_max(1 - 2**-24)  # rounding must not reach 1
        samples = signals.generate(uniform, self.size).numpy()
        return Windows(samples, np.full(len(draws), self.size), np.full((len(draws), PREFIX_LENGTH), np.nan))
