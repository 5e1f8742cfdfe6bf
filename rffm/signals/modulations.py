"""Every modulation: its family of waveforms, its constellation, and the ranges that its settings are drawn from.

A waveform is a function of continuous time, so any symbol rate is free.
"""

import cmath
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rffm.errors import RffmError
from rffm.signals.draws import Stream, between, normal, octets, uniform
from rffm.signals.planes import GAUSSIAN_RAMP, LEAD, RAMP, ROLL_OFFS, SINC, TAPS, pair, phasor, turned

MESSAGE_CENTER = 0.65  # cycles a symbol; the sharpest root raised cosine then spans 0.05 to 1.25, like a voice band
OFDM_OCCUPIED = 13 / 16
OFDM_PREFIX = 1 / 4
BURST_FRACTION = (0.2, 0.7)  # of the window
BURST_EDGE = 0.05  # of the burst

Points = tuple[complex, ...]  # a constellation, at any scale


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


class Modulation(NamedTuple):
    family: Family
    samples_per_symbol: tuple[float, float]
    points: Points = (0,)  # their number divides 256
    pulses: range = range(1)
    depth: tuple[float, float] = (1, 1)
    burst: bool = False


def _levels(order: int) -> Points:
    """Return the odd numbers on both sides of zero."""
    return tuple(range(1 - order, order, 2))


def _ask(order: int) -> Points:
    return tuple(range(order))


def _psk(order: int) -> Points:
    return _ring(order, 1, 0.5 if order == 4 else 0)


def _qam(order: int) -> Points:
    """Return a square, or where there is none, a cross: the next square without its corners."""
    side = math.isqrt(order if math.isqrt(order) ** 2 == order else order * 9 // 8)
    corner = math.isqrt((side**2 - order) // 4)
    square = (i + 1j * q for i in _levels(side) for q in _levels(side))
    return tuple(point for point in square if min(abs(point.real), abs(point.imag)) < side - 2 * corner)


# For each ring: its points, its radius, and the first point's angle as a fraction of the angle between two.
_APSK_RINGS: dict[int, list[tuple[int, float, float]]] = {
    16: [(4, 1, 0.5), (12, 2.85, 0.5)],
    32: [(4, 1, 0.5), (12, 2.84, 0.5), (16, 5.27, 0)],
    64: [(8, 1, 0.5), (16, 2.2, 0.5), (20, 3.6, 0.5), (20, 5.2, 0.5)],
    128: [(8, 1, 0.5), (16, 2, 0.5), (24, 3, 0.5), (32, 4, 0.5), (48, 5, 0.5)],
}


def _apsk(order: int) -> Points:
    return tuple(point for ring in _APSK_RINGS[order] for point in _ring(*ring))


def _ring(count: int, radius: float, first: float) -> Points:
    return tuple(cmath.rect(radius, 2 * math.pi * (index + first) / count) for index in range(count))


def _linear(points: Points, family: Family = LINEAR) -> Modulation:
    return Modulation(family, (3, 16), points, range(len(ROLL_OFFS)))


def _keyed(order: int, index: float, pulse: int) -> Modulation:
    fewest = max(4, 2 * order * index)  # the tones then fill half of the band at most
    turns = tuple(level * index / 2 for level in _levels(order))
    return Modulation(FREQUENCY_KEYED, (fewest, 4 * fewest), turns, range(pulse, pulse + 1))


def _ofdm(size: int) -> Modulation:
    length = size * (1 + OFDM_PREFIX)
    family = Family(partial(_ofdm_stream, size=size), values_per_symbol=int(2 * length))
    return Modulation(family, (1.25 * length, 4 * length), _qam(16), range(SINC, SINC + 1))


_KEYINGS = {"FSK": (1, RAMP), "GFSK": (1, GAUSSIAN_RAMP), "MSK": (0.5, RAMP), "GMSK": (0.5, GAUSSIAN_RAMP)}

TABLE = {
    "OOK": _linear(_ask(2)),
    **{f"{order}ASK": _linear(_ask(order)) for order in (4, 8)},
    "PAM4": _linear(_levels(4)),
    "BPSK": _linear(_psk(2)),
    "QPSK": _linear(_psk(4)),
    "OQPSK": _linear(_psk(4), STAGGERED),
    **{f"{order}PSK": _linear(_psk(order)) for order in (8, 16, 32)},
    **{f"{order}APSK": _linear(_apsk(order)) for order in (16, 32, 64, 128)},
    **{f"{order}QAM": _linear(_qam(order)) for order in (16, 32, 64, 128, 256)},
    **{
        name if order == 2 and name != "FSK" else f"{order}{name}": _keyed(order, *keying)
        for name, keying in _KEYINGS.items()
        for order in (2, 4, 8)
    },
    "AM-SSB-WC": Modulation(SINGLE_SIDEBAND, (8, 32), depth=(0.3, 0.7)),
    "AM-SSB-SC": Modulation(SINGLE_SIDEBAND, (8, 32)),
    "AM-DSB-WC": Modulation(DOUBLE_SIDEBAND, (8, 32), depth=(0.2, 0.3)),
    "AM-DSB-SC": Modulation(DOUBLE_SIDEBAND, (8, 32)),
    "FM": Modulation(FREQUENCY_MODULATED, (16, 64), depth=(0.3, 1)),
    "WBFM": Modulation(FREQUENCY_MODULATED, (48, 192), depth=(2, 4)),
    **{f"OFDM-{size}": _ofdm(size) for size in (64, 256)},
    "LFM": Modulation(CHIRP, (128, 1024), depth=(32, 96)),
    "LFM-TRIANGLE": Modulation(ALTERNATING_CHIRP, (128, 1024), depth=(32, 96)),
    "CSS": Modulation(CHIRP, (160, 1024), tuple(chip / 128 for chip in range(128)), depth=(128, 128)),
}
TABLE |= {f"BURST-{name}": TABLE[name]._replace(burst=True) for name in ("OOK", "QPSK", "GFSK", "OFDM-64", "LFM")}

# RadioML 2016's names for waveforms that the table already has.
SYNONYMS = {"QAM16": "16QAM", "QAM64": "64QAM", "CPFSK": "MSK", "AM-DSB": "AM-DSB-WC", "AM-SSB": "AM-SSB-SC"}
TABLE |= {synonym: TABLE[name] for synonym, name in SYNONYMS.items()}

MODULATIONS = tuple(TABLE)
DISTINCT = tuple(name for name in TABLE if name not in SYNONYMS)  # nothing could tell a synonym from its twin
RADIOML_2016 = ("8PSK", "AM-DSB", "AM-SSB", "BPSK", "CPFSK", "GFSK", "PAM4", "QAM16", "QAM64", "QPSK", "WBFM")
RADIOML_2018 = (
    *("OOK", "4ASK", "8ASK", "BPSK", "QPSK", "8PSK", "16PSK", "32PSK", "16APSK", "32APSK", "64APSK", "128APSK"),
    *("16QAM", "32QAM", "64QAM", "128QAM", "256QAM", "AM-SSB-WC", "AM-SSB-SC", "AM-DSB-WC", "AM-DSB-SC"),
    *("FM", "GMSK", "OQPSK"),
)


def look_up(names: Sequence[str]) -> list[Modulation]:
    known = f"The modulations are {', '.join(MODULATIONS)}"
    if isinstance(names, str) or not len(names):
        raise RffmError(f"give a list of one or more modulations, not {names!r}. {known}")
    if unknown := [repr(name) for name in names if name not in TABLE]:
        raise RffmError(f"there is no modulation named {', '.join(unknown)}. {known}")
    return [TABLE[name] for name in names]
