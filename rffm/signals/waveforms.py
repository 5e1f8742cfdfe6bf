"""The families of waveforms. Each is a function of continuous time, so any symbol rate is free."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rffm.signals.draws import Stream, between, normal, octets, uniform
from rffm.signals.planes import LEAD, TAPS, pair, phasor, turned

MESSAGE_CENTER = 0.65  # cycles a symbol; the sharpest root raised cosine then spans 0.05 to 1.25, like a voice band
OFDM_OCCUPIED = 13 / 16
OFDM_PREFIX = 1 / 4
BURST_FRACTION = (0.2, 0.7)  # of the window
BURST_EDGE = 0.05  # of the burst


class Rows(NamedTuple):
    """Examples, as one family sees them."""

    keys: Tensor  # (B, 1)
    position: Tensor  # (B, S) float64: each sample's time, in symbols
    end: int  # no position of this family's examples reaches it
    rate: Tensor  # (B, 1) float64: symbols a sample
    points: Tensor  # (2, B, 256) planes: the symbol that each octet stands for
    depth: Tensor  # (B, 1): each family that uses it says what it means

    def symbols(self, count: int) -> Tensor:
        return self.points.gather(2, octets(self.keys, Stream.SYMBOLS, count).expand(2, -1, -1))


class Family(NamedTuple):
    """A waveform is random `values`, shaped by a pulse and then passed through `modulate`."""

    values: Callable[[Rows], Tensor] | None  # (1 or 2, B, K)
    modulate: Callable[[Rows, Tensor], Tensor] = lambda rows, shaped: shaped
    values_per_symbol: int = 1
    stagger: float = 0  # how far Q runs ahead of I, in symbols


def _symbols(rows: Rows) -> Tensor:
    return rows.symbols(rows.end + 1 + TAPS)


def _cycles(rows: Rows) -> Tensor:
    """Return the phase of a keyed frequency. A symbol is the cycles that it turns while the symbol lasts."""
    return rows.symbols(rows.end + TAPS)[:1].cumsum(2)


def _noise(rows: Rows) -> Tensor:
    return normal(rows.keys, Stream.SYMBOLS, rows.end + TAPS)


def _message(rows: Rows, noise: Tensor) -> Tensor:
    """Return band-limited noise of unit power, with positive frequencies only. Its real part stands for sound."""
    return turned(noise, MESSAGE_CENTER * rows.position)


def _single_sideband(rows: Rows, noise: Tensor) -> Tensor:
    """`depth` is the sideband's fraction of the RMS amplitude. The rest is the carrier."""
    i, q = _message(rows, noise) * rows.depth
    return pair(i + (1 - rows.depth.square()).sqrt(), q)


def _double_sideband(rows: Rows, noise: Tensor) -> Tensor:
    """`depth` is as for one sideband."""
    envelope = _message(rows, noise)[0] * (math.sqrt(2) * rows.depth) + (1 - rows.depth.square()).sqrt()
    return pair(envelope, torch.zeros_like(envelope))


def _frequency_modulated(rows: Rows, noise: Tensor) -> Tensor:
    """`depth` is the RMS frequency deviation, in cycles a symbol."""
    return phasor(_message(rows, noise)[0].double().cumsum(1) * (math.sqrt(2) * rows.depth * rows.rate))


def _ofdm_stream(rows: Rows, size: int) -> Tensor:
    """Return symbols of a cyclic prefix and a transform of `size` subcarriers, with DC and the edges left empty."""
    side, count = int(size * OFDM_OCCUPIED) // 2, rows.end + 1
    length, prefix = 2 * size, int(2 * size * OFDM_PREFIX)  # twice oversampled, to stay where the sinc is flat
    upper, lower = rows.symbols(count * 2 * side).unflatten(2, (count, 2 * side)).chunk(2, dim=3)
    spectrum = torch.cat([F.pad(upper, (1, length - 1 - 2 * side)), lower], dim=3).movedim(0, -1).contiguous()
    body = torch.view_as_real(torch.fft.ifft(torch.view_as_complex(spectrum), norm="forward")).movedim(-1, 0)
    return torch.cat([body[..., -prefix:], body], dim=3).flatten(2).roll(LEAD, dims=2)  # a prefix starts at position 0


def ofdm(size: int) -> Family:
    return Family(partial(_ofdm_stream, size=size), values_per_symbol=int(2 * size * (1 + OFDM_PREFIX)))


def _chirp(rows: Rows, _: Tensor, alternating: bool = False) -> Tensor:
    """Sweep once a symbol, over `depth` cycles a symbol. A symbol is the fraction of the sweep to start at."""
    index = rows.position.long()
    start = rows.symbols(rows.end)[0].gather(1, index.clamp_max(rows.end - 1))  # other families' rows run further
    swept = (rows.position.frac().float() + start).frac()
    cycles = (swept * (swept - 1) - start * (start - 1)) * (rows.depth / 2)  # zero at both ends, so it never jumps
    down = octets(rows.keys, Stream.DIRECTION, 1) + (index if alternating else 0)
    return phasor(cycles * (1 - 2 * (down & 1)))


LINEAR = Family(_symbols)
STAGGERED = Family(_symbols, stagger=0.5)
FREQUENCY_KEYED = Family(_cycles, lambda rows, cycles: phasor(cycles[0]))
SINGLE_SIDEBAND = Family(_noise, _single_sideband)
DOUBLE_SIDEBAND = Family(_noise, _double_sideband)
FREQUENCY_MODULATED = Family(_noise, _frequency_modulated)
CHIRP = Family(None, _chirp)
ALTERNATING_CHIRP = Family(None, partial(_chirp, alternating=True))


def burst_gate(keys: Tensor, past: int, samples: int) -> Tensor:
    """Return a gain, (B, past + samples), that keeps one stretch of the last `samples`, with smooth edges."""
    fraction, place = uniform(keys, Stream.BURST, 2).T[..., None]
    length = (between(BURST_FRACTION, fraction) * samples).ceil()
    time = torch.arange(-past, samples, device=keys.device) + 0.5 - (place * (samples - length + 1)).floor()
    rise = (torch.minimum(time, length - time) / (BURST_EDGE * length)).clamp(0, 1)
    return (math.pi / 2 * rise).sin().square()
