"""Tune, filter and resample windows of samples, all in one pair of FFTs."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft

MARGIN = 64  # output samples on each side of a window, which take the filter's circular wrap-around
TRANSITION = 1 / 32  # the width of the filter's skirts, as a fraction of the output rate


class Channelizer:
    """Makes windows of `size` samples at a rate that is `ratio` times lower than the input's.

    A window needs `length` input samples, which begin `lead` samples before it, and it covers `span` of them.
    """

    def __init__(self, size: int, ratio: float = 1.0) -> None:
        self.size, self.span = size, max(round(size * ratio), 1)
        self.length = fft.next_fast_len(math.ceil((size + 2 * MARGIN) * ratio))
        self._outputs = round(self.length / ratio)
        self.lead = round(MARGIN * self.length / self._outputs)

    def __call__(self, samples: np.ndarray, center: ArrayLike, low: ArrayLike, high: ArrayLike) -> np.ndarray:
        """Return (B, size) from (B, length), with `center` moved to 0 Hz and only the band from `low` to `high` kept.

        Frequencies are (B,) or scalars, in cycles per input sample. The passband has unit gain.
        """
        center, low, high = (np.broadcast_to(x, len(samples))[:, None] * self.length for x in (center, low, high))
        offsets = np.rint(fft.fftfreq(self._outputs, 1 / self._outputs)).astype(int)
        bins = np.rint(center).astype(int) + offsets
        beyond = np.clip(np.maximum(low - bins, bins - high) / (TRANSITION * self._outputs), 0, 1)
        response = np.cos(np.pi / 2 * beyond) ** 2 * (np.abs(offsets + 0.25) <= self.length / 2)
        bins %= self.length
        spectra = np.take_along_axis(fft.fft(samples, norm="forward"), bins, 1) * response.astype(np.float32)
        return fft.ifft(spectra, norm="forward", overwrite_x=True)[:, MARGIN : MARGIN + self.size]
