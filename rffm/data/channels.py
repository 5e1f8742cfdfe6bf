"""How a transmission becomes a classifier's windows, the same in training, in evaluation and on a live stream.

A window's channel is a row of numbers: the input's rate over the model's (0 for samples as they are), the frequency
that is moved to 0 Hz and the passband's edges in cycles per input sample, the DC
offset, and the samples at which the window's capture begins and ends.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from rffm.data.segments import Segments, Sliding
from rffm.dsp import Channelizer, Transmission
from rffm.dsp.channels import TRANSITION

RATIO, CENTER, LOW, HIGH, DC_I, DC_Q, FIRST, LAST = range(8)
MEAN_FREQUENCY = np.inf  # a center that each window takes from its own samples
RATE_TOLERANCE = 0.01
GUARD = 0.08  # the passband's margin around a transmission, as a fraction of the model's rate
OFF_DC = 0.05  # where a resampled carrier is put for a model that takes a carrier at 0 Hz for a DC offset
FEWEST_WINDOWS, MOST_WINDOWS = 4, 24  # that a transmission is judged by, if it has so many

channelizer = lru_cache(maxsize=64)(Channelizer)


@dataclass(frozen=True)
class Tuner:
    """What a classifier takes: windows of `size` samples at one of `rates`, or at any rate if there are none."""

    size: int
    rates: tuple[float, ...] = ()
    filtered: bool = False  # whether all but the transmission's own band is removed
    tuned: bool = True  # whether its frequency is moved to 0 Hz

    def ratio(self, rate: float | None) -> float:
        """Return how many samples at `rate` become one of the model's."""
        served = not rate or not self.rates or any(is_same_rate(rate, own) for own in self.rates)
        return 1.0 if served else float(rate or 0) / self.rates[0]

    def span(self, rate: float | None) -> int:
        """Return how many samples at `rate` a window covers."""
        return channelizer(self.size, self.ratio(rate)).span

    def sliding(self, segments: Segments, hop: int | None = None, to_end: bool = False) -> Sliding:
        """Return windows along the segments that are resampled if they have to be, and not filtered."""
        ratios = segments.each(lambda recording: self.ratio(recording.sample_rate), float)
        if (ratios == 1).all():
            return Sliding(segments, self.size, hop, to_end)
        channel = np.zeros((len(segments), LAST + 1))
        channel[:, RATIO] = ratios * (ratios != 1)
        channel[self.tuned & (ratios > 1), CENTER] = MEAN_FREQUENCY
        channel[:, [LOW, HIGH]], channel[:, FIRST], channel[:, LAST] = (-np.inf, np.inf), segments.start, segments.end
        spans = segments.each(lambda recording: self.span(recording.sample_rate))
        return Sliding(replace(segments, channel=channel), spans, hop, to_end)

    def channel(self, found: Transmission, rate: float | None, first: int, last: int) -> list[float]:
        """Return the channel of a transmission's windows. Its filter stops short of any neighbour."""
        ratio, (below, above) = self.ratio(rate), found.room
        center = (found.low + found.high) / 2 * self.tuned
        low = min(found.low, max(found.low - GUARD / ratio, below + 2 * TRANSITION / ratio))
        high = max(found.high, min(found.high + GUARD / ratio, above - 2 * TRANSITION / ratio))
        if not self.filtered:
            center = (center - OFF_DC / ratio) * (self.tuned and ratio > 1)
            low, high = (low if below > -1 else -math.inf), (high if above < 1 else math.inf)
        return [ratio, center, low, high, found.dc.real, found.dc.imag, first, last]

    def starts(self, found: Transmission, rate: float | None, most: int | None = None) -> np.ndarray:
        """Return where its windows start: just before each pulse, and half a window apart within a long one.

        Windows that are aligned to the pulses vary less, which sets unknown transmitters further apart.
        """
        span = self.span(rate)
        lead, hop = span // 16 * self.filtered, max(span // 2, 1)
        starts = np.concatenate([np.arange(a - lead, max(b - span, a - lead) + 1, hop) for a, b in found.pulses])
        most = most or min(max((found.end - found.start) // span, FEWEST_WINDOWS), MOST_WINDOWS)
        return starts[evenly(len(starts), most)]


def is_same_rate(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=RATE_TOLERANCE)


def evenly(count: int, most: int) -> np.ndarray:
    """Return up to `most` evenly spaced positions below `count`."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def margins(size: int, ratio: float) -> tuple[int, int]:
    """Return how many input samples before a window's start `tune` needs, and how many in all."""
    return (channelizer(size, ratio).lead, channelizer(size, ratio).length) if ratio else (0, size)


def tune(samples: np.ndarray, starts: np.ndarray, channel: np.ndarray, size: int) -> np.ndarray:
    """Return (N, size) windows from the complex input that begins at `starts`. All channels have one ratio."""
    if not (ratio := float(channel[0, RATIO])):
        return samples
    samples -= (channel[:, DC_I] + 1j * channel[:, DC_Q]).astype(np.complex64)[:, None]
    for row, first, last in zip(samples, *(channel[:, [FIRST, LAST]].T - starts).clip(0).astype(int), strict=True):
        row[:first] = row[last:] = 0
    center = channel[:, CENTER].copy()
    if (free := center == MEAN_FREQUENCY).any():
        rest = samples[free] - samples[free].mean(1, keepdims=True, dtype=complex)
        center[free] = np.angle(np.vecdot(rest[:, :-1], rest[:, 1:])) / math.tau - OFF_DC / ratio
    return channelizer(size, ratio)(samples, center, channel[:, LOW], channel[:, HIGH])
