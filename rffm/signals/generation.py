"""From seeds to a batch: draw each row's settings, make the rows of each family together, and send them."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rffm.config.impairments import CHANNEL, MAX_CLOCK_OFFSET_PPM, Impairments
from rffm.errors import RffmError
from rffm.signals import channel, waveforms
from rffm.signals.draws import Stream, keys_of, uniform
from rffm.signals.modulations import MODULATIONS, Family, look_up
from rffm.signals.planes import ROLL_OFFS, SINC, energy, rows_at_once

SMALLEST_POWER = 1e-12  # a short stretch of OOK may be all zeros


class Signals(NamedTuple):
    samples: Tensor  # (B, S) complex64
    labels: Tensor  # (B,) indices into the modulations that were asked for
    snr_db: Tensor  # (B,), infinite without noise


class Settings(NamedTuple):
    """What a receiver would have to estimate, each (B,). Sample n lies at start + n / samples_per_symbol symbols."""

    labels: Tensor
    samples_per_symbol: Tensor
    start: Tensor
    pulse: Tensor
    depth: Tensor

    @property
    def roll_off(self) -> Tensor:
        """Of the root raised cosine that shapes a linear modulation."""
        return self.depth.new_tensor([*ROLL_OFFS, math.nan])[self.pulse.clamp_max(SINC)]


class _Table(NamedTuple):
    """The modulations that were asked for, as tensors that labels index."""

    families: dict[Family, float]  # each with its fewest samples a symbol
    family: Tensor
    lows: Tensor  # (M, 3): the logarithm of the samples a symbol, the pulse, the depth
    spans: Tensor
    points: Tensor
    burst: Tensor


@functools.lru_cache(maxsize=256)
def _table(names: tuple[str, ...], device: torch.device) -> _Table:
    entries = look_up(names)
    families = {
        entry.family: min(other.samples_per_symbol[0] for other in entries if other.family is entry.family)
        for entry in entries
    }
    ranges = [
        [[math.log(end) for end in entry.samples_per_symbol], (entry.pulses.start, entry.pulses.stop), entry.depth]
        for entry in entries
    ]
    lows, highs = torch.tensor(ranges, dtype=torch.float64, device=device).unbind(2)
    points = [entry.points * (256 // len(entry.points)) for entry in entries]
    return _Table(
        families,
        torch.tensor([list(families).index(entry.family) for entry in entries], device=device),
        lows,
        highs - lows,
        torch.tensor(points, dtype=torch.complex64, device=device),
        torch.tensor([entry.burst for entry in entries], device=device),
    )


def _settings(keys: Tensor, table: _Table) -> Settings:
    draws = uniform(keys, Stream.SETTINGS, 5).double()
    labels = (draws[:, 0] * len(table.family)).long()
    log_samples, pulse, depth = (table.lows[labels] + table.spans[labels] * draws[:, 2:]).unbind(1)
    return Settings(labels, log_samples.contiguous().exp(), draws[:, 1], pulse.long(), depth.float())


def describe(seeds: Tensor, modulations: Sequence[str] = MODULATIONS) -> Settings:
    """The settings that `generate` draws for these seeds, before any impairment."""
    look_up(modulations)
    return _settings(keys_of(seeds, Stream.GENERATE), _table(tuple(modulations), seeds.device))


def generate(
    seeds: Tensor, samples: int, modulations: Sequence[str] = MODULATIONS, impairments: Impairments = CHANNEL
) -> Signals:
    """One example a seed, on the seeds' device, sent with unit power. Row j depends on no seed but seeds[j]."""
    look_up(modulations)
    if samples < 1:
        raise RffmError(f"an example needs at least one sample, not {samples}")
    keys, device = keys_of(seeds, Stream.GENERATE), seeds.device
    table = _table(tuple(modulations), device)
    settings, drawn = _settings(keys, table), channel.draw(keys, impairments)

    past = channel.longest_delay(impairments)  # echoes need the signal from before the window
    rate = (1 + 1e-6 * drawn.get("clock_offset_ppm", 0.0)) / settings.samples_per_symbol[:, None]
    time = torch.arange(past + samples, dtype=torch.float64, device=device)
    sent = torch.empty(2, len(seeds), past + samples, dtype=torch.float32, device=device)
    at_once, family_of = rows_at_once(past + samples, device), table.family[settings.labels]
    groups = family_of.argsort().split(family_of.bincount(minlength=len(table.families)).tolist())
    for (family, fewest), group in zip(table.families.items(), groups, strict=True):
        end = math.ceil((past + samples) * (1 + 1e-6 * MAX_CLOCK_OFFSET_PPM) / fewest) + 1
        for rows in group.split(at_once) if len(group) else ():
            position = (time * rate[rows]).add_(settings.start[rows, None])
            points, pulse, depth = table.points[settings.labels[rows]], settings.pulse[rows], settings.depth[rows, None]
            sent[:, rows] = family(waveforms.Rows(keys[rows], position, end, rate[rows], points, pulse, depth))
    if len(bursts := table.burst[settings.labels].nonzero()[:, 0]):
        sent[:, bursts, :past] = 0
        sent[:, bursts, past:] = waveforms.burst(sent[:, bursts, past:], keys[bursts])

    received = sent.new_empty(len(seeds), samples, dtype=torch.complex64)
    for first in range(0, len(seeds), at_once):
        part = slice(first, first + at_once)
        unit = sent[:, part] / (energy(sent[:, part, past:]) / samples).clamp_min(SMALLEST_POWER).sqrt()
        i, q = channel.receive(unit, past, keys[part], {name: value[part] for name, value in drawn.items()})
        torch.complex(i, q, out=received[part])
    snr_db = drawn["snr_db"][:, 0].float() if "snr_db" in drawn else torch.full_like(settings.depth, math.inf)
    return Signals(received, settings.labels, snr_db)
