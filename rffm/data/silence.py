"""Move the random windows of pretraining out of silence, and onto signal.

A small corpus goes through the detector once, and each window is centred on a random sample of a pulse. That would take
too long for a large one, where a window is the first of its candidates whose middle is well above the noise.
"""

from dataclasses import replace

import numpy as np

from rffm.data.reading import read_into
from rffm.data.segments import Segments, Sliding, scrambled

MOST_DETECTED_SAMPLES, LEAST_COST = 1 << 25, 1 << 15  # a short segment costs the detector as much as this many samples
FEWEST_WINDOWS, FEWEST_SAMPLES = 4, 1 << 13  # a shorter segment is a clip, and is used whole
PROBES, PROBE_SAMPLES = 512, 256  # that a segment's noise is measured on
MOST_CORRELATION = 0.6  # of neighbouring samples of noise. A signal with two samples a symbol has more
OVER_NOISE = 2.0  # a candidate's power
MOST_BUSY = 0.9  # of a segment, or else it is used whole
ROUNDS = 8  # of 1, 2, 4, ... candidates
BLOCK_SAMPLES = 1 << 18
NO_PULSES = np.empty((0, 3), np.int64)  # a pulse is its segment, start and end


class Silence:
    """A segment in which nothing stands out from noise is used whole: it may be signal throughout, or below the noise.

    Every result depends on the samples alone, and never on which windows were asked for before.
    """

    def __init__(self, segments: Segments, size: int) -> None:
        self._segments, self._size = segments, size
        # Each segment's fraction of signal, which is NaN until it is measured, and the power that a candidate needs.
        clips = segments.each(lambda x: x.examples is not None)
        clips |= segments.length < max(FEWEST_WINDOWS * size, FEWEST_SAMPLES)
        self._busy, self._threshold = np.where(clips, 1, np.nan), np.full(len(segments), np.nan)
        pulses = [NO_PULSES]
        if segments.length[~clips].clip(LEAST_COST).sum() <= MOST_DETECTED_SAMPLES:
            pulses += map(self._detect, np.flatnonzero(~clips).tolist())
        rows, starts, self._ends = np.concatenate(pulses).T
        self._through = np.cumsum(self._ends - starts)  # the samples of all pulses up to each one's end
        self._totals = np.bincount(rows, self._ends - starts, len(segments)).astype(np.int64)
        self._before = self._totals.cumsum() - self._totals

    def fractions(self, rows: np.ndarray) -> np.ndarray:
        """Return the fraction of each of these segments that is skipped."""
        for row in np.unique(rows[np.isnan(self._busy[rows])]):
            powers, noise = _measure(self._segments[row : row + 1])
            self._gate(row, powers, OVER_NOISE * noise if (powers > OVER_NOISE * noise).sum() > 1 else 0)
        return 1 - self._busy[rows]

    def avoid(self, windows: Segments, rows: np.ndarray, draws: np.ndarray) -> Segments:
        """Return the windows, each moved within its row's segment as its uniform draw decides."""
        if not (bursty := self.fractions(rows) > 0).any():
            return windows
        start, detected = windows.start.copy(), self._totals[rows] > 0
        held = self._segments[mine := rows[detected]]
        nth = self._before[mine] + (draws[detected] * self._totals[mine]).astype(np.int64)
        pulse = np.searchsorted(self._through, nth, side="right")
        middles = self._ends[pulse] - (self._through[pulse] - nth)
        start[detected] = (middles - self._size // 2).clip(held.start, held.end - self._size)

        pending, probe = np.flatnonzero(bursty & ~detected), min(self._size, PROBE_SAMPLES)
        for count in 1 << np.arange(ROUNDS):
            if not len(pending):
                break
            owners = rows[pending].repeat(count)
            positions = scrambled(draws[pending, None], count + np.arange(count))
            candidates = self._segments[owners].windows(self._size, positions.ravel())
            low = candidates.start + (self._size - probe) // 2
            powers = _powers(_samples(candidates.clipped(low, low + probe)))
            loud = (powers > self._threshold[owners]).reshape(-1, count)
            found = loud.any(1)
            start[pending[found]] = candidates.start.reshape(-1, count)[found, loud.argmax(1)[found]]
            pending = pending[~found]
        return replace(windows, start=start)

    def _gate(self, row: int, powers: np.ndarray, threshold: float) -> None:
        """Set the power that a segment's candidates need. At 0, only dropouts are skipped."""
        busy = np.mean(powers > threshold)
        self._threshold[row], self._busy[row] = threshold, busy if 0 < busy < MOST_BUSY else 1

    def _detect(self, row: int) -> np.ndarray:
        """Return the row, start and end of each pulse in a segment, unless it is to be used whole."""
        powers, noise = _measure(segment := self._segments[row : row + 1])
        self._gate(row, powers, 0)
        pulses = _pulses(segment) if noise else NO_PULSES[:, 1:]
        if not 0 < (busy := np.diff(pulses).sum() / segment.length[0]) < MOST_BUSY:
            return NO_PULSES
        self._busy[row] = busy
        return np.column_stack([np.full(len(pulses), row), pulses])


def _measure(segment: Segments) -> tuple[np.ndarray, float]:
    """Return the powers of probes all over a segment, and its noise power: 0 if even its quietest parts are signal."""
    tiles = Sliding(segment, PROBE_SAMPLES)
    positions = np.sort(scrambled(np.zeros(1), 1 + np.arange(PROBES)))  # even ones could miss every periodic burst
    probes = tiles[:][0] if len(tiles) <= PROBES else segment[[0] * PROBES].windows(PROBE_SAMPLES, positions)
    powers = _powers(samples := _samples(probes))
    if not (live := powers > 0).any():
        return powers, 0
    noise = float(np.quantile(powers[live], 0.25))
    quiet = samples[live & (powers <= noise)].astype(np.complex128)
    quiet -= quiet.mean(1, keepdims=True)
    correlation = np.abs((quiet[:, 1:] * quiet[:, :-1].conj()).sum(1)) / np.square(np.abs(quiet)).sum(1)
    return powers, noise if np.median(correlation) < MOST_CORRELATION else 0


def _pulses(segment: Segments) -> np.ndarray:
    """Return the start and end of each pulse that the detector finds, less any overlap with those before it."""
    from rffm.dsp import detect  # SciPy is slow to import, and a corpus of clips never needs it

    ((recording, first, _),), end = segment, int(segment.end[0])
    blocks = (_samples(segment.clipped(at, at + BLOCK_SAMPLES))[0] for at in range(first, end, BLOCK_SAMPLES))
    found = detect((np.nan_to_num(block, posinf=0, neginf=0) for block in blocks), recording.sample_rate)
    pulses = np.concatenate([NO_PULSES[:, 1:], *(transmission.pulses for transmission in found)])
    starts, ends = pulses[pulses[:, 0].argsort()].T
    ends = np.maximum.accumulate(ends)
    return first + np.column_stack([np.maximum(starts, np.r_[0, ends][:-1]), ends])


def _samples(windows: Segments) -> np.ndarray:
    """Return windows of one length as complex rows, which need not be finite."""
    return read_into(np.empty((len(windows), windows.length[0], 2), np.float32), windows).view(np.complex64)[..., 0]


def _powers(samples: np.ndarray) -> np.ndarray:
    """Return each row's power without its DC: exactly 0 where it is constant, or not finite."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = (centred := samples - samples[:, :1]).view(np.float32)
        powers = np.einsum("ij,ij->i", values, values) / samples.shape[1] - np.square(np.abs(centred.mean(1)))
    return np.nan_to_num(powers, posinf=0, neginf=0)
