"""Captures of made-up ISM-band devices, as a cheap receiver records them: bursts, and much silence."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rffm.errors import ArgumentError, listed


class Device(NamedTuple):
    chip_seconds: float
    zero: str  # the chips of a 0 bit
    one: str
    bits: int
    deviation: float = 0  # in Hz, for FSK. Without it, the chips key the carrier on and off


DEVICES = {
    "doorbell": Device(300e-6, "1000", "1110", 75),
    "thermometer": Device(500e-6, "100", "10000", 48),
    "keyfob": Device(200e-6, "01", "10", 160),
    "tyre": Device(100e-6, "01", "10", 160, 30e3),
    "meter": Device(400e-6, "0", "1", 160, 12e3),
}


class Sent(NamedTuple):
    name: str
    start: int
    end: int
    hertz: float  # from the center


def transmission(name: str, rate: float, random: np.random.Generator) -> np.ndarray:
    """Return one packet of random bits at 0 Hz, with pulses of amplitude 1."""
    if name not in DEVICES:
        raise ArgumentError(f"there is no device {name!r}. There are {listed(DEVICES)}")
    device = DEVICES[name]
    chips = np.array([*"".join(random.choice([device.zero, device.one], device.bits)).strip("0")], int)
    per_chip = device.chip_seconds * rate * random.uniform(0.98, 1.02)
    levels = np.interp(np.arange(len(chips) * per_chip), per_chip * _ramps(len(chips)), chips.repeat(2))
    if not device.deviation:
        return levels.astype(np.complex64)
    return np.exp(2j * np.pi * device.deviation / rate * np.cumsum(2 * levels - 1)).astype(np.complex64)


def _ramps(count: int) -> np.ndarray:
    """Return when each chip has settled and when it begins to change, in chips."""
    return (np.arange(count)[:, None] + [0.05, 0.95]).ravel()


def capture(
    names: Sequence[str], rate: float, random: np.random.Generator, bands: Sequence[float] = (0,)
) -> tuple[np.ndarray, list[Sent]]:
    """Return complex samples within (-1, 1) in which the devices send in turn on each band, and what each sent.

    Each is 12 to 25 dB above the noise in 250 kHz. The receiver has its own gain, a DC offset and a spur.
    """
    ends, sent, packets = [0] * len(bands), [], []
    for name in names:
        band, packet = int(np.argmin(ends)), transmission(name, rate, random)
        start, hertz = ends[band] + int(random.uniform(0.1, 0.2) * rate), bands[band] + random.uniform(-50e3, 50e3)
        ends[band] = start + len(packet)
        sent.append(Sent(name, start, ends[band], hertz))
        packets.append(packet * _tone(hertz / rate, len(packet)) * 10 ** (random.uniform(12, 25) / 20))
    size, deviation = max(ends) + int(0.15 * rate), (rate / 250e3 / 2) ** 0.5
    samples = random.standard_normal(2 * size, np.float32).view(np.complex64) * deviation
    samples += complex(*random.uniform(-0.5, 0.5, 2)) + 0.3 * _tone(random.uniform(-0.5, 0.5), size)
    for (_, start, end, _), packet in zip(sent, packets, strict=True):
        samples[start:end] += packet
    return samples * (random.uniform(0.5, 0.95) / float(np.abs(samples).max())), sent


def _tone(cycles: float, count: int) -> np.ndarray:
    return np.exp(2j * np.pi * cycles * np.arange(count)).astype(np.complex64)


def as_cu8(samples: np.ndarray) -> np.ndarray:
    """Return the bytes that rtl_sdr would give."""
    return np.rint(128 + 127 * samples.view(np.float32)).astype(np.uint8)
