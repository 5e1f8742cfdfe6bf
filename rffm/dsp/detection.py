"""Find transmissions in time and frequency, in a stream of any length.

In each block of the spectrogram, runs of bins above the noise floor extend the open track with a similar spectrum or
start a new one. A track that has been quiet for a while ends. It is a transmission of its own, unless its envelope
shows it to be part of another: the second tone of FSK, a harmonic of a clipped receiver, or an I/Q image.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import ndimage

from rffm.dsp.floor import FRAMES, Block, NoiseFloor
from rffm.errors import ArgumentError

ASSUMED_RATE = 1e6  # sets the time scales where the sample rate is unknown
THRESHOLD = 6.0  # a cell's power over the floor; noise alone passes it in one cell of 10^12
FEWEST_CELLS = 3  # above the threshold, in a transmission
PIECE_BLOCKS = 32  # about 1 s: a longer transmission is reported in pieces
NEAR_BINS, NEAR_RANGE = 12, 100  # a signal hides those within so many bins that are so many times weaker
SPLATTER_BINS = 48  # the same distance for a whole track, of key clicks or distortion
PEAK_RANGE, EDGE_RANGE = 6, 20  # a band holds the peaks within 8 dB of the highest, down to 13 dB below it


@dataclass(frozen=True)
class Transmission:
    """Times are in samples from the stream's start, and frequencies in cycles per sample, from -0.5 to 0.5."""

    start: int
    end: int
    low: float
    high: float
    snr_db: float  # of its pulses, over the noise between `low` and `high`
    pulses: np.ndarray = field(repr=False, compare=False)  # (N, 2): where each starts and ends
    power: float = field(default=1.0, repr=False)  # of its pulses, over the noise in the whole band
    dc: complex = field(default=0j, repr=False)  # the receiver's DC offset at the time
    room: tuple[float, float] = field(default=(-np.inf, np.inf), repr=False)  # up to the neighbours that are on with it

    @classmethod
    def throughout(cls, start: int, end: int) -> "Transmission":
        """Return one that fills the band between two samples."""
        return cls(start, end, -0.5, 0.5, np.nan, np.array([[start, end]]))

    def moved(self, samples: int) -> "Transmission":
        return replace(self, start=self.start + samples, end=self.end + samples, pulses=self.pulses + samples)


@dataclass(eq=False)
class _Track:
    first: int  # the frame that `envelope` starts at
    envelope: np.ndarray  # the power above the floor in each frame
    spectrum: np.ndarray  # the same in each bin, summed over frames
    noise: np.ndarray  # the floor in each bin, when it began
    start: int  # in frames
    end: int
    cells: int

    def during(self, start: int, end: int) -> np.ndarray:
        """Return the envelope between two frames, with zeros where it has none."""
        out = np.zeros(end - start, np.float32)
        held = self.envelope[max(start - self.first, 0) : max(end - self.first, 0)]
        out[max(self.first - start, 0) :][: len(held)] = held
        return out

    def edges(self) -> np.ndarray:
        """Return the first and the last bin of its band."""
        peaks, skirts = (self.spectrum >= self.spectrum.max() / depth for depth in (PEAK_RANGE, EDGE_RANGE))
        return np.flatnonzero(ndimage.binary_propagation(peaks, mask=skirts))[[0, -1]]

    def absorb(self, other: "_Track") -> None:
        first, last = min(self.first, other.first), max(x.first + len(x.envelope) for x in (self, other))
        self.first, self.envelope = first, self.during(first, last) + other.during(first, last)
        self.start, self.end = min(self.start, other.start), max(self.end, other.end)
        self.spectrum, self.cells = self.spectrum + other.spectrum, self.cells + other.cells


class Detector:
    """Takes a stream in chunks of any size, and returns each transmission about a third of a second after its end."""

    def __init__(self, sample_rate: float | None = None) -> None:
        if sample_rate is not None and not 0 < sample_rate < np.inf:
            raise ArgumentError(f"sample_rate must be a positive number of Hz, not {sample_rate}")
        self._floor = NoiseFloor(sample_rate or ASSUMED_RATE)
        self._tracks: list[_Track] = []
        self._closed: list[_Track] = []
        self._gap = self._floor.block_rows * FRAMES  # pulses that are closer than this are one transmission
        self._frame = self._count = 0
        self.longest_delay = (PIECE_BLOCKS + self._floor.ahead_blocks + 2) * self._floor.block_samples  # from a start

    @property
    def wanted(self) -> int:
        """How many more samples complete a block. Only then can a transmission be returned."""
        return self._floor.wanted

    def push(self, samples: np.ndarray) -> list[Transmission]:
        """Take the next complex samples, which must be finite, and return the transmissions that have ended."""
        self._count += len(samples)
        return [found for block in self._floor.push(samples) for found in self._advance(block)]

    def finish(self) -> list[Transmission]:
        """End the stream, and return the remaining transmissions."""
        ended = [found for block in self._floor.finish() for found in self._advance(block)]
        return [*ended, *self._close(self._tracks)]

    def _advance(self, block: Block) -> list[Transmission]:
        for island, bins in _islands(block):
            open_ = [track for track in self._tracks if island.start - track.end <= self._gap]
            alike = [_similarity(track.spectrum, island.spectrum, bins) for track in open_]
            if alike and max(alike) > 0.4:
                open_[int(np.argmax(alike))].absorb(island)
            else:
                self._tracks.append(island)
        now = self._frame = block.first + len(block.frames)
        longest = PIECE_BLOCKS * self._gap
        self._closed, ended = [track for track in self._closed if now - track.end < longest], []
        while over := [x for x in self._tracks if now - x.end > self._gap or now - x.first >= longest]:
            ended += self._close(over)
        return ended

    def _close(self, tracks: Iterable[_Track]) -> list[Transmission]:
        ended = []
        for track in sorted(tracks, key=lambda x: x.spectrum.sum()):
            self._tracks.remove(track)
            others = sorted(self._tracks, key=lambda x: -x.spectrum.sum())
            over = track.end < self._frame - FRAMES
            if host := next((other for other in others if _one_transmitter(track, other, over)), None):
                host.absorb(track)
            elif track.cells >= FEWEST_CELLS:
                ended.append(self._measure(track))
                self._closed.append(track)
        return ended

    def _measure(self, track: _Track) -> Transmission:
        bins, hop = self._floor.bins, self._floor.hop
        low, high = track.edges()
        loud = track.spectrum.max() / 30
        others = [x for x in (*self._tracks, *self._closed) if x.start < track.end and x.end > track.start]
        bands = [x.edges() for x in others if x.spectrum.max() > loud]
        below = max((top for _, top in bands if top < low), default=-np.inf)
        above = min((bottom for bottom, _ in bands if bottom > high), default=np.inf)
        envelope = track.during(track.start, track.end)
        smooth = ndimage.uniform_filter1d(envelope, 3, mode="nearest")
        level = np.sum(np.square(smooth, dtype=float)) / np.abs(smooth).sum()  # pulses weigh in it, and pauses do not
        on = smooth >= min(level / 4, smooth.max())
        edges = np.flatnonzero(np.diff(on, prepend=False, append=False)).reshape(-1, 2)
        pulses = (track.start + edges) * hop + hop // 2
        if pulses[0, 0] <= hop // 2:
            pulses[0, 0] = 0
        if pulses[-1, 1] + (FRAMES + 1) * hop > self._count:  # it reaches into the last row, which is dropped
            pulses[-1, 1] = self._count
        power, noise = max(float(envelope[on].mean()), 1e-30), track.noise[low : high + 1]
        return Transmission(
            start=int(pulses[0, 0]),
            end=int(pulses[-1, 1]),
            low=max(float(low - 0.5) / bins - 0.5, -0.5),
            high=float(high + 0.5) / bins - 0.5,
            snr_db=float(10 * np.log10(power / noise.sum(dtype=float))),
            pulses=pulses,
            power=power / bins / float(np.median(noise)),
            dc=self._floor.dc,
            room=(float(below + 0.5) / bins - 0.5, float(above - 0.5) / bins - 0.5),
        )


def detect(chunks: Iterable[np.ndarray], sample_rate: float | None = None) -> Iterator[Transmission]:
    """Yield the transmissions in consecutive chunks of complex samples, in the order in which they end."""
    detector = Detector(sample_rate)
    for chunk in chunks:
        yield from detector.push(chunk)
    yield from detector.finish()


def _islands(block: Block) -> Iterator[tuple[_Track, slice]]:
    """Yield each run of bins that holds signal in this block, as a track of one block."""
    hot = block.rows > THRESHOLD * block.floor
    if not hot.any():
        return
    noise, cells = block.floor.mean(0), hot.sum(0)
    excess = np.maximum(block.rows.mean(0) - noise, 0)
    raised = (cells > 0) | (excess > noise / 2)
    raised &= excess > ndimage.maximum_filter1d(excess * raised, 2 * NEAR_BINS + 1, mode="wrap") / NEAR_RANGE
    for (bins,) in ndimage.find_objects(ndimage.label(raised | ndimage.binary_closing(raised))[0]):
        if not cells[bins].any():
            continue
        floor = block.floor[:, bins].sum(1)
        on = np.flatnonzero(hot[:, bins].any(1) | (block.rows[:, bins].sum(1) > 3 * floor))
        spectrum = np.zeros_like(excess)
        spectrum[bins] = excess[bins] * len(block.frames)
        envelope = block.frames[:, bins].sum(1) - floor.repeat(FRAMES)
        start, end = block.first + FRAMES * int(on[0]), block.first + FRAMES * int(on[-1] + 1)
        yield _Track(block.first, envelope, spectrum, noise, start, end, int(cells[bins].sum())), bins


def _similarity(track: np.ndarray, island: np.ndarray, bins: slice) -> float:
    """Return the Bhattacharyya coefficient of two spectra: 1 for the same shape, and 0 where they share no bin."""
    if not track[bins].any():
        return 0
    return float(np.sqrt(track[bins] / track.sum() * (island[bins] / island[bins].sum())).sum())


def _one_transmitter(a: _Track, b: _Track, ended: bool) -> bool:
    """Return whether one track lies within the other's time, and depends on it. `ended` is false for a mere piece."""
    start, end = max(a.start, b.start), min(a.end, b.end)
    if end - start < 0.7 * min(a.end - a.start, b.end - b.start):
        return False
    weak, strong = sorted((x.during(start - 2 * FRAMES, end + 2 * FRAMES).astype(float) for x in (a, b)), key=np.sum)
    if weak.sum() > strong.sum() / 10:  # equals that merely start and end together are two transmitters
        return _correlated(weak[3 * FRAMES : -3 * FRAMES], strong[3 * FRAMES : -3 * FRAMES])
    together = ended and max(abs(a.start - b.start), abs(a.end - b.end)) <= 2 * FRAMES
    near = abs(a.spectrum.argmax() - b.spectrum.argmax()) <= SPLATTER_BINS
    if near and (together or weak.sum() < strong.sum() / 100):
        return True
    paused = ndimage.maximum_filter1d(strong, 3) < strong.max() / 8
    keyed = paused.mean() > 0.1 and weak[paused].mean() < weak.mean() / 4
    return bool(keyed) or _correlated(weak, strong)


def _correlated(x: np.ndarray, y: np.ndarray) -> bool:
    """Return whether two envelopes rise and fall together, or in turn as the tones of FSK do."""
    if len(x) < 2 * FRAMES:
        return False
    x, y = x - x.mean(), y - y.mean()
    return bool(abs(x @ y) > max(0.4, 3 / len(x) ** 0.5) * np.sqrt((x @ x) * (y @ y)))
