"""A stream's spectrogram, block by block, with the noise floor under each of its cells.

The floor is a spectral shape times a gain. The shape changes slowly and holds the receiver's passband, spurs and DC.
The gain is measured in every row, so it follows AGC, gain steps and dropouts at once.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage

BIN_HZ, FEWEST_BINS, MOST_BINS = 4000, 64, 8192
FRAMES = 8  # half-overlapping FFT frames that are averaged into a row, of about 1 ms
QUARTILE = 0.745  # the lower quartile of such a row's noise, over its mean
BLOCK_SECONDS = 0.03
LOOKAHEAD_SECONDS = 0.25  # a rise of the whole band is a burst if it ends within this time, and else a gain step
HISTORY = 128  # blocks that the shape is estimated from
TINY = 1e-30


@dataclass(eq=False)
class Block:
    """Powers are per bin, from the lowest frequency up, and scaled so that white noise has its variance in each."""

    first: int  # its first frame's index in the stream
    frames: np.ndarray  # (rows * FRAMES, bins)
    rows: np.ndarray  # (rows, bins)
    live: np.ndarray  # (rows,): False in and beside a dropout
    mean: complex  # of its samples
    background: np.ndarray  # (bins,): the power that is there most of the time
    floor: np.ndarray = field(init=False)  # (rows, bins)


class NoiseFloor:
    """Blocks lie at fixed places in the stream, so nothing depends on how its chunks are cut."""

    def __init__(self, sample_rate: float) -> None:
        self.bins = int(np.clip(2 ** round(np.log2(sample_rate / BIN_HZ)), FEWEST_BINS, MOST_BINS))
        self.hop = self.bins // 2
        row_seconds = FRAMES * self.hop / sample_rate
        self.block_rows = int(np.clip(round(BLOCK_SECONDS / row_seconds), 4, 64))
        self.block_samples = self.block_rows * FRAMES * self.hop
        self.dc = 0j  # the receiver's DC offset
        self.ahead_blocks = int(np.clip(round(LOOKAHEAD_SECONDS / row_seconds / self.block_rows), 2, 10))
        window = np.hanning(self.bins + 1)[:-1] * (-1) ** np.arange(self.bins)  # the signs put 0 Hz in the middle
        self._window = np.repeat(window / np.linalg.norm(window), 2).astype(np.float32)
        self._samples, self._filled = np.empty(self.block_samples + self.hop, np.complex64), 0
        self._count, self._scale = 0, np.float32(0)
        self._ahead = deque[Block]()
        self._history = deque[tuple[np.ndarray, float, complex]](maxlen=HISTORY)  # background, mean power, mean
        self._powers = deque[np.ndarray](maxlen=2 * self.ahead_blocks + 1)  # of each row, and 0 in a dropout
        self._shape = self._lines = np.empty(0)

    @property
    def wanted(self) -> int:
        return len(self._samples) - self._filled

    def push(self, samples: np.ndarray) -> Iterator[Block]:
        """Yield the blocks whose lookahead these samples complete."""
        while len(samples):
            taken, samples = np.split(samples, [self.wanted])
            self._samples[self._filled : self._filled + len(taken)] = taken
            self._filled += len(taken)
            if self._filled == len(self._samples):
                self._add(self._samples)
                self._samples[: self.hop], self._filled = self._samples[-self.hop :], self.hop
                if len(self._ahead) > self.ahead_blocks:
                    yield self._next()

    def finish(self) -> Iterator[Block]:
        """Yield the remaining blocks. Samples after the last whole row are dropped."""
        if (rows := (self._filled - self.hop) // (FRAMES * self.hop)) > 0:
            self._add(self._samples[: (rows * FRAMES + 1) * self.hop])
        self._filled = 0
        while self._ahead:
            yield self._next()

    def _add(self, samples: np.ndarray) -> None:
        values = samples.view(np.float32)
        if not self._scale and (peak := np.abs(values).max()) > TINY:  # so that no gain overflows a float32 power
            self._scale = np.float32(2 ** -np.round(np.log2(peak)))
        windowed = sliding_window_view(values, 2 * self.bins)[:: self.bins] * (self._window * self._scale)
        frames = np.abs(fft.fft(windowed.view(np.complex64), overwrite_x=True))
        frames *= frames
        rows = frames.reshape(-1, FRAMES, self.bins).mean(1)
        hops = samples[: len(frames) * self.hop].reshape(len(rows), FRAMES, self.hop)[..., :: self.hop // 32]
        flat = (hops == hops[..., :1]).all(2)
        live = ~ndimage.maximum_filter1d(flat.any(1), 3)
        rows[flat.all(1)] = 0
        background = _quartile(rows[live], 0) / QUARTILE + TINY if live.any() else np.full(self.bins, TINY, np.float32)
        block = Block(self._count * self.block_rows * FRAMES, frames, rows, live, complex(samples.mean()), background)
        if live.any():
            self._history.append((background, float(rows[live].mean()), block.mean))
        self._count += 1
        self._ahead.append(block)
        self._powers.append(np.where(live, rows.mean(1), 0))

    def _next(self) -> Block:
        block = self._ahead.popleft()
        if len(self._history) < HISTORY // 4 or self._count % 8 == 0:
            self._estimate_shape(block)
        gain = _quartile(block.rows / self._shape, 1) / QUARTILE

        # A morphological opening in time keeps steps and removes bursts, which a row's own gain would take for noise.
        powers = np.concatenate(self._powers)
        if np.count_nonzero(powers) > len(powers) / 2:  # else the zeros are no dropouts, but silence without noise
            powers, block.rows[~block.live] = np.where(powers > 0, powers, np.inf), 0
        span = self.ahead_blocks * self.block_rows
        lasting = ndimage.grey_opening(np.pad(powers, span, "edge"), span | 1)[span:-span]
        end = len(powers) - sum(len(later.rows) for later in self._ahead)
        lasting = lasting[end - len(gain) : end] / self._shape.mean()
        gain = np.where(gain > 4 * lasting, lasting, np.maximum(gain, _quartile(gain, 0)))

        least = np.maximum(1e-7 * block.rows.max(1, keepdims=True), self._lines + TINY)
        block.floor = np.maximum(gain[:, None] * np.maximum(self._shape, 0.03), least, dtype=np.float32)
        strong = block.background > 30 * (usual := block.floor.mean(0))
        block.background[strong] = usual[strong]  # in the history, so that a long transmission never becomes floor
        return block

    def _estimate_shape(self, block: Block) -> None:
        """Take each bin's median over the quieter half of the history, less the signals that never pause."""
        history = self._history or [(block.background, 0, block.mean)]
        backgrounds, powers, means = map(np.array, zip(*history, strict=True))
        self.dc = complex(np.median(means.real), np.median(means.imag))
        levels = self._level(backgrounds)
        quiet = np.argsort(powers / levels, kind="stable")[: -(-len(levels) // 2)]
        shape = np.median(backgrounds[quiet] / levels[quiet, None], axis=0)
        shape /= self._level(shape)
        smooth = ndimage.grey_opening(shape, 5, mode="wrap")  # a bare carrier is narrower than this
        wide = smooth > np.maximum(10, ndimage.maximum_filter1d(shape, 5, mode="wrap") / 300)
        signal = ndimage.binary_propagation(wide, mask=shape > 2)
        lines = (shape > 2 * smooth) & ~signal  # DC and some spurs do not fall with the gain
        self._shape = np.where(signal, 1, shape)
        self._lines = np.where(lines, np.median(backgrounds[quiet], axis=0), 0)

    def _level(self, spectra: np.ndarray) -> np.ndarray:
        """Return the noise level in the receiver's passband, which may be as little as the middle fifth of the band."""
        middle = spectra[..., 3 * self.bins // 8 : 5 * self.bins // 8]
        return np.maximum(_quartile(spectra, -1), _quartile(middle, -1))


def is_like_noise(windows: np.ndarray) -> np.ndarray:
    """Return whether each of the complex (N, T) windows has a flat spectrum, but for spurs and the band's edges."""
    if windows.shape[1] < 64:
        return np.ones(len(windows), bool)
    frames = sliding_window_view(windows - windows.mean(1, keepdims=True), 32, axis=1)[:, ::16]
    spectra = fft.fftshift(np.square(np.abs(fft.fft(frames * np.hanning(33)[:-1]))).mean(1), 1)
    smooth = ndimage.median_filter(spectra, (1, 5), mode="wrap")[:, 4:-4] + TINY**2
    return np.exp(np.log(smooth).mean(1)) > 0.85 * smooth.mean(1)


def _quartile(values: np.ndarray, axis: int) -> np.ndarray:
    return np.sort(values, axis).take(values.shape[axis] // 4, axis)
