"""The families of waveforms. Each gives planes as a function of continuous time, so any symbol rate is free."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rffm.signals.draws import Stream, between, normal, octets, uniform
from rffm.signals.planes import LEAD, SINC, TAPS, phasor, planes_of, shape, turned

MESSAGE_CENTER = 0.65  # cycles a symbol; the sharpest root raised cosine then spans 0.05 to 1.25, like a voice band
OFDM_OCCUPIED = 13 / 16
OFDM_PREFIX = 1 / 4
BURST_SHARE = (0.2, 0.7)  # of the window
BURST_EDGE = 0.05  # of the burst


class Rows(NamedTuple):
    """Examples of one family."""

    keys: Tensor  # (B, 1)
    position: Tensor  # (B, S) float64: each sample's time, in symbols
    end: int  # no position reaches it
    rate: Tensor  # (B, 1) float64: symbols a sample
    points: Tensor  # (B, 256) complex64: the symbol that each octet stands for
    pulse: Tensor  # (B,)
    depth: Tensor  # (B, 1): each family that uses it says what it means

    def symbols(self, count: int) -> Tensor:
        return self.points.gather(1, octets(self.keys, Stream.SYMBOLS, count))


def linear(rows: Rows) -> Tensor:
    return shape(planes_of(rows.symbols(rows.end + TAPS)), rows.position, rows.pulse)


def staggered(rows: Rows) -> Tensor:
    """Q runs half a symbol from I."""
    i, q = planes_of(rows.symbols(rows.end + 1 + TAPS)).split(1)
    return torch.cat([shape(i, rows.position, rows.pulse), shape(q, rows.position + 0.5, rows.pulse)])


def frequency_keyed(rows: Rows) -> Tensor:
    """A symbol is the cycles that the phase turns while it lasts, so the phase is their running sum, joined up."""
    cycles = rows.symbols(rows.end + TAPS).real.cumsum(1)
    return phasor(shape(cycles[None], rows.position, rows.pulse)[0])


def _message(rows: Rows) -> Tensor:
    """Band-limited noise of unit power, with positive frequencies only. Its real part stands for sound."""
    noise = shape(normal(rows.keys, Stream.SYMBOLS, rows.end + TAPS), rows.position, rows.pulse)
    return turned(noise, MESSAGE_CENTER * rows.position)


def single_sideband(rows: Rows) -> Tensor:
    """`depth` is the sideband's share of the RMS amplitude. The rest is the carrier."""
    planes = _message(rows) * rows.depth
    planes[0] += (1 - rows.depth.square()).sqrt()
    return planes


def double_sideband(rows: Rows) -> Tensor:
    """`depth` is as for one sideband."""
    envelope = _message(rows)[0] * (math.sqrt(2) * rows.depth) + (1 - rows.depth.square()).sqrt()
    return torch.stack([envelope, torch.zeros_like(envelope)])


def frequency_modulated(rows: Rows) -> Tensor:
    """`depth` is the RMS deviation, in cycles a symbol."""
    return phasor(_message(rows)[0].double().cumsum(1) * (math.sqrt(2) * rows.depth * rows.rate))


def ofdm(rows: Rows, size: int) -> Tensor:
    """A symbol is a cyclic prefix and a transform of `size` subcarriers, with those at DC and the edges left empty."""
    side, count = int(size * OFDM_OCCUPIED) // 2, rows.end + 1
    length, prefix = 2 * size, int(2 * size * OFDM_PREFIX)  # twice oversampled, to stay where the sinc is flat
    data = rows.symbols(count * 2 * side).unflatten(1, (count, 2 * side))
    spectrum = data.new_zeros(len(data), count, length)
    spectrum[..., 1 : side + 1], spectrum[..., -side:] = data.chunk(2, dim=2)
    body = torch.fft.ifft(spectrum)
    stream = torch.cat([body[..., -prefix:], body], dim=2).flatten(1).roll(LEAD, dims=1)  # a prefix starts at 0
    return shape(planes_of(stream), rows.position * (length + prefix), SINC)


def chirp(rows: Rows, alternating: bool = False) -> Tensor:
    """One sweep a symbol, over `depth` cycles a symbol. A symbol is the share of the sweep to start at."""
    index = rows.position.long()
    start = rows.symbols(rows.end).real.gather(1, index)
    swept = (rows.position.frac().float() + start).frac()
    cycles = (swept * (swept - 1) - start * (start - 1)) * (rows.depth / 2)  # zero at both ends, so it never jumps
    down = octets(rows.keys, Stream.DIRECTION, 1) + (index if alternating else 0)
    return phasor(cycles * (1 - 2 * (down & 1)))


def burst(planes: Tensor, keys: Tensor) -> Tensor:
    """Keep one stretch of each row, with smooth edges."""
    samples = planes.shape[2]
    share, place = uniform(keys, Stream.BURST, 2).T[..., None]
    length = (between(BURST_SHARE, share) * samples).ceil()
    time = torch.arange(samples, device=planes.device) + 0.5 - (place * (samples - length + 1)).floor()
    rise = (torch.minimum(time, length - time) / (BURST_EDGE * length)).clamp(0, 1)
    return planes * (math.pi / 2 * rise).sin().square()
