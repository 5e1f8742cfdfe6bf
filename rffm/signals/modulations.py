"""Every modulation: its family, its constellation, and the ranges that an example draws its settings from."""

import cmath
import math
from collections.abc import Sequence
from typing import NamedTuple

from rffm.errors import RffmError
from rffm.signals import waveforms
from rffm.signals.planes import GAUSSIAN_RAMP, RAMP, ROLL_OFFS, SINC
from rffm.signals.waveforms import Family

Points = tuple[complex, ...]  # a constellation, at any scale


class Modulation(NamedTuple):
    family: Family
    samples_per_symbol: tuple[float, float]
    points: Points = (0,)  # their number divides 256
    pulses: range = range(1)
    depth: tuple[float, float] = (1, 1)
    burst: bool = False


def _levels(order: int) -> Points:
    """The odd numbers on both sides of zero."""
    return tuple(range(1 - order, order, 2))


def _ask(order: int) -> Points:
    return tuple(range(order))


def _psk(order: int) -> Points:
    return _ring(order, 1, 0.5 if order == 4 else 0)


def _qam(order: int) -> Points:
    """A square, or where there is none, a cross: the next square without its corners."""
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


def _linear(points: Points, family: Family = waveforms.LINEAR) -> Modulation:
    return Modulation(family, (3, 16), points, range(len(ROLL_OFFS)))


def _keyed(order: int, index: float, pulse: int) -> Modulation:
    fewest = max(4, 2 * order * index)  # the tones then fill half of the band at most
    turns = tuple(level * index / 2 for level in _levels(order))
    return Modulation(waveforms.FREQUENCY_KEYED, (fewest, 4 * fewest), turns, range(pulse, pulse + 1))


def _ofdm(size: int) -> Modulation:
    length = size * (1 + waveforms.OFDM_PREFIX)
    return Modulation(waveforms.ofdm(size), (1.25 * length, 4 * length), _qam(16), range(SINC, SINC + 1))


_KEYINGS = {"FSK": (1, RAMP), "GFSK": (1, GAUSSIAN_RAMP), "MSK": (0.5, RAMP), "GMSK": (0.5, GAUSSIAN_RAMP)}

TABLE = {
    "OOK": _linear(_ask(2)),
    **{f"{order}ASK": _linear(_ask(order)) for order in (4, 8)},
    "PAM4": _linear(_levels(4)),
    "BPSK": _linear(_psk(2)),
    "QPSK": _linear(_psk(4)),
    "OQPSK": _linear(_psk(4), waveforms.STAGGERED),
    **{f"{order}PSK": _linear(_psk(order)) for order in (8, 16, 32)},
    **{f"{order}APSK": _linear(_apsk(order)) for order in (16, 32, 64, 128)},
    **{f"{order}QAM": _linear(_qam(order)) for order in (16, 32, 64, 128, 256)},
    **{
        name if order == 2 and name != "FSK" else f"{order}{name}": _keyed(order, *keying)
        for name, keying in _KEYINGS.items()
        for order in (2, 4, 8)
    },
    "AM-SSB-WC": Modulation(waveforms.SINGLE_SIDEBAND, (8, 32), depth=(0.3, 0.7)),
    "AM-SSB-SC": Modulation(waveforms.SINGLE_SIDEBAND, (8, 32)),
    "AM-DSB-WC": Modulation(waveforms.DOUBLE_SIDEBAND, (8, 32), depth=(0.2, 0.3)),
    "AM-DSB-SC": Modulation(waveforms.DOUBLE_SIDEBAND, (8, 32)),
    "FM": Modulation(waveforms.FREQUENCY_MODULATED, (16, 64), depth=(0.3, 1)),
    "WBFM": Modulation(waveforms.FREQUENCY_MODULATED, (48, 192), depth=(2, 4)),
    **{f"OFDM-{size}": _ofdm(size) for size in (64, 256)},
    "LFM": Modulation(waveforms.CHIRP, (128, 1024), depth=(32, 96)),
    "LFM-TRIANGLE": Modulation(waveforms.ALTERNATING_CHIRP, (128, 1024), depth=(32, 96)),
    "CSS": Modulation(waveforms.CHIRP, (160, 1024), tuple(chip / 128 for chip in range(128)), depth=(128, 128)),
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
