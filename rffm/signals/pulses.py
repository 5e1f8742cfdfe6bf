"""Slowly keyed transmitters, such as the remote controls and sensors of the ISM bands.

Each seed is one device, with a line code, a frame and an oscillator of its own. Its signal alternates between marks
and spaces, whose lengths carry the bits. OOK sends a mark as a pulse, and FSK sends both as tones.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rffm.signals.draws import Stream, between, check_seeds, keys_of, normal, uniform
from rffm.signals.planes import phasor

SHORTEST_UNIT, LONGEST_UNIT = 6, 320  # samples: 40 kBd to 800 Bd at 250 kS/s
LONGEST_SPACE = 1000  # samples, so that most windows hold a pulse
FSK_FRACTION = 0.3
NOISE_FLOOR = 1e-3  # so that a space is noise at any gain


class Device(NamedTuple):
    """A uniform draw, (B, 1), for each trait of a transmitter."""

    code: Tensor
    unit: Tensor
    ratio: Tensor
    gap: Tensor
    duty: Tensor
    frame: Tensor
    preamble: Tensor
    sync: Tensor
    start: Tensor
    keying: Tensor
    deviation: Tensor
    rise: Tensor
    fall: Tensor
    ringing: Tensor
    leakage: Tensor
    chirp: Tensor
    droop: Tensor
    settling: Tensor
    coherence: Tensor
    phase_noise: Tensor


def generate_pulses(seeds: Tensor, samples: int) -> Tensor:
    """Return (B, 2, S) float32, with a peak near 1. Row j depends on seeds[j] alone."""
    check_seeds(seeds)
    keys = keys_of(seeds, Stream.PULSES)
    device = Device(*uniform(keys, Stream.SETTINGS, len(Device._fields)).split(1, dim=1))
    fsk = device.keying < FSK_FRACTION
    unit = _log_between((SHORTEST_UNIT, LONGEST_UNIT), torch.where(fsk, 0.7 * device.unit, device.unit.sqrt()))
    lengths = _run_lengths(keys, device, unit, samples // SHORTEST_UNIT + 4)
    edges = torch.cat([torch.zeros_like(unit), lengths], 1).double().cumsum(1)
    time = torch.arange(samples, device=seeds.device) + device.start * edges[:, 2:3]
    run = torch.searchsorted(edges, time, right=True).sub_(1).clamp_max_(lengths.shape[1] - 1)
    since, is_mark = (time - edges.gather(1, run)).float(), run % 2 == 0

    # An edge is the step response of a damped resonator, which has settled before the next edge.
    rise = _log_between((0.3, 12), device.rise).minimum(unit / 6)
    edge = torch.where(is_mark, rise, rise * _log_between((0.3, 1.5), device.fall))
    left = (-since / edge).clamp_min(-30).exp() * (since / edge * (6 * device.ringing - 3).clamp_min(0)).cos()
    level = torch.where(is_mark, 1 - left, left)

    # A cheap oscillator drifts in frequency and power as it warms, and may start each pulse at a new phase.
    cold = (-since / (unit * _log_between((0.05, 3), device.settling))).clamp_min(-30).exp()
    leakage = (_log_between((1e-4, 0.2), device.leakage) - 0.01).clamp_min(0)
    pulse = level * (1 + 0.4 * (2 * device.droop - 1) ** 3 * cold) + leakage * (1 - level)
    drift = 0.03 * (2 * device.chirp - 1) ** 5 * cold * is_mark
    deviation = _log_between((0.25, 16), device.deviation) / unit
    frequency = torch.where(fsk, deviation.clamp_max(0.25) * (2 * level - 1), drift)
    walk = normal(keys, Stream.PHASE_NOISE, samples)[0] * _log_between((2e-4, 1e-2), device.phase_noise)
    restart = uniform(keys, Stream.DIRECTION, lengths.shape[1]).gather(1, run // 2) * (~fsk & (device.coherence < 0.5))
    sent = phasor((frequency + walk).double().cumsum(1) + restart) * torch.where(fsk, 1, pulse)
    return (sent + NOISE_FLOOR * normal(keys, Stream.NOISE, samples)).transpose(0, 1)


def _run_lengths(keys: Tensor, device: Device, unit: Tensor, runs: int) -> Tensor:
    """Return the samples in each mark and space, (B, runs or one more), a mark first."""
    pairs = math.ceil(runs / 2)
    first, second = uniform(keys, Stream.SYMBOLS, 2 * pairs).unflatten(1, (pairs, 2)).unbind(2)
    frame = between((24, 96), device.frame).floor()
    place = (torch.arange(pairs, device=keys.device) + (device.start * 4096).floor()) % frame
    payload = place >= (device.preamble * 0.6 - 0.2) * frame  # a preamble repeats the zero bit
    bit, other = (payload & (first < 0.5)).float(), (payload & (second < 0.5)).float()
    longer, gap = between((0.7, 2.3), device.ratio), _log_between((1, 5), device.gap)
    codes = [
        (1 + longer * bit, 1 + longer * (1 - bit)),  # pulse width, in a fixed period
        (1 + longer * bit, gap / 2 + 0.5 + 0 * bit),  # pulse width, with a fixed gap
        (1 + 0 * bit, gap * (1 + longer * bit)),  # pulse position
        (1 + bit, 1 + other),  # Manchester
        tuple(1 + payload * (1 - x).log2().neg().floor() for x in (first, second)),  # NRZ
    ]
    code = (device.code * len(codes)).long()[..., None].expand(-1, pairs, 1)
    marks, spaces = (torch.stack(choices, 2).gather(2, code)[..., 0] for choices in zip(*codes, strict=True))
    spaces = torch.where(place == frame - 1, spaces + between((0, 10), device.sync), spaces)
    duty = between((-0.15, 0.15), device.duty)
    return torch.stack([(marks + duty) * unit, ((spaces - duty) * unit).clamp_max(LONGEST_SPACE)], 2).flatten(1)


def _log_between(ends: tuple[float, float], fraction: Tensor) -> Tensor:
    return between((math.log(ends[0]), math.log(ends[1])), fraction).exp()
