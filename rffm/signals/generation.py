"""From seeds to a batch: draw each row's settings, make its waveform, and pass that through the channel.

Eager code makes the rows of each family together. Compiled code needs static shapes, so there every row goes through
every family, inside a few fused kernels, and keeps the result of its own.
"""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rffm.config.impairments import CHANNEL, MAX_CLOCK_OFFSET_PPM, Impairments
from rffm.errors import RffmError
from rffm.signals import channel
from rffm.signals.draws import Stream, check_seeds, keys_of, uniform
from rffm.signals.modulations import MODULATIONS, Family, Rows, burst_gate, look_up
from rffm.signals.planes import ROLL_OFFS, SINC, TAPS, energy, pair, planes_of, rows_at_once, shape
from rffm.transfers import upload
from rffm_kernels.torch_internals import dynamo_config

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
        """The roll-off of the root raised cosine that shapes a linear modulation."""
        return self.depth.new_tensor([*ROLL_OFFS, math.nan])[self.pulse.clamp_max(SINC)]


class _Table(NamedTuple):
    """The modulations that were asked for, as tensors that labels index."""

    families: list[tuple[Family, float]]  # each with its fewest samples a symbol
    family: Tensor
    lows: Tensor  # (M, 3): the logarithm of the samples a symbol, the pulse, the depth
    spans: Tensor
    points: Tensor  # (2, M, 256)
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
    lows, highs = torch.tensor(ranges, dtype=torch.float64).unbind(2)
    points = torch.tensor([entry.points * (256 // len(entry.points)) for entry in entries], dtype=torch.complex64)
    family = torch.tensor([list(families).index(entry.family) for entry in entries])
    tensors = family, lows.contiguous(), highs - lows, planes_of(points), torch.tensor([x.burst for x in entries])
    return _Table(list(families.items()), *(upload(tensor, device) for tensor in tensors))


def _settings(keys: Tensor, table: _Table) -> Settings:
    draws = uniform(keys, Stream.SETTINGS, 5).double()
    labels = (draws[:, 0] * len(table.family)).long()
    log_samples, pulse, depth = (table.lows[labels] + table.spans[labels] * draws[:, 2:]).unbind(1)
    return Settings(labels, log_samples.contiguous().exp(), draws[:, 1], pulse.long(), depth.float())


def describe(seeds: Tensor, modulations: Sequence[str] = MODULATIONS) -> Settings:
    """Return the settings that `generate` draws for these seeds, before any impairment."""
    look_up(modulations)
    check_seeds(seeds)
    return _settings(keys_of(seeds, Stream.GENERATE), _table(tuple(modulations), seeds.device))


def generate(
    seeds: Tensor,
    samples: int,
    modulations: Sequence[str] = MODULATIONS,
    impairments: Impairments = CHANNEL,
    device: torch.device | str | None = None,
    compile: bool = False,
) -> Signals:
    """Return one example a seed, sent with unit power, on `device` or else the seeds'. Row j depends on seeds[j] alone.

    It never waits for a GPU if the seeds are on the host, or with `compile`, which compiles once for each shape.
    """
    look_up(modulations)
    check_seeds(seeds)
    if samples < 1:
        raise RffmError(f"an example needs at least one sample, not {samples}")
    there = upload(seeds, torch.device(device or seeds.device))
    table = _table(tuple(modulations), there.device)
    if compile:
        with warnings.catch_warnings(), dynamo_config(recompile_limit=256):
            warnings.filterwarnings("ignore", ".*code generation for complex operators")  # OFDM's transform is cuFFT's
            pairs, *rest = _compiled()(there, samples, table, impairments, None)
    else:
        near, labels = _table(tuple(modulations), seeds.device), describe(seeds, modulations).labels
        members = [*(near.family[labels] == index for index in range(len(table.families))), near.burst[labels]]
        groups = [upload(mask.nonzero()[:, 0], there.device) for mask in members]
        pairs, *rest = _generate(there, samples, table, impairments, groups)
    return Signals(torch.view_as_complex(pairs), *rest)


@functools.cache
def _compiled() -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    """Reductions are not autotuned, since a resumed run must get the same bits."""
    return torch.compile(_generate, fullgraph=True, dynamic=False, options={"deterministic": True})


def _generate(
    seeds: Tensor, samples: int, table: _Table, impairments: Impairments, groups: list[Tensor] | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return samples (B, S, 2), labels and SNRs. `groups` are the rows of each family and, last, those with a burst."""
    keys = keys_of(seeds, Stream.GENERATE)
    settings, drawn = _settings(keys, table), channel.draw(keys, impairments)
    past = channel.longest_delay(impairments)  # echoes need the signal from before the window
    rate = (1 + 1e-6 * drawn.get("clock_offset_ppm", 0.0)) / settings.samples_per_symbol[:, None]
    time = torch.arange(past + samples, dtype=torch.float64, device=seeds.device)
    at_once = rows_at_once(past + samples, seeds.device)
    ends = [math.ceil(len(time) * (1 + 1e-6 * MAX_CLOCK_OFFSET_PPM) / fewest) + 1 for _, fewest in table.families]

    def rows_of(picked: Tensor | slice, end: int) -> Rows:
        position = (time * rate[picked]).add_(settings.start[picked, None])
        points = table.points[:, settings.labels[picked]]
        return Rows(keys[picked], position, end, rate[picked], points, settings.depth[picked, None])

    if groups is None:
        views = [(family, rows_of(slice(None), end)) for (family, _), end in zip(table.families, ends, strict=True)]
        sent = _send_every_family(views, table.family[settings.labels, None], settings.pulse)
        sent = sent * torch.where(table.burst[settings.labels, None], burst_gate(keys, past, samples), 1)
    else:
        sent = torch.empty(2, len(seeds), past + samples, dtype=torch.float32, device=seeds.device)
        for (family, _), end, group in zip(table.families, ends, groups[:-1], strict=True):
            for picked in group.split(at_once) if len(group) else ():
                sent[:, picked] = _send(family, rows_of(picked, end), settings.pulse[picked])
        if len(bursts := groups[-1]):
            sent[:, bursts] *= burst_gate(keys[bursts], past, samples)

    received = sent.new_empty(len(seeds), samples, 2)
    for first in range(0, len(seeds), at_once):
        part = slice(first, first + at_once)
        unit = sent[:, part] / (energy(sent[:, part, past:]) / samples).clamp_min(SMALLEST_POWER).sqrt()
        planes = channel.receive(unit, past, keys[part], {name: value[part] for name, value in drawn.items()})
        received[part] = planes.movedim(0, -1)
    snr_db = drawn["snr_db"][:, 0].float() if "snr_db" in drawn else torch.full_like(settings.depth, math.inf)
    return received, settings.labels, snr_db


def _send(family: Family, rows: Rows, pulse: Tensor) -> Tensor:
    """Return the waveforms of rows that are all of one family."""
    if family.values is None:
        return family.modulate(rows, rows.position)
    position = rows.position * family.values_per_symbol
    position = pair(position, position + family.stagger) if family.stagger else position
    return family.modulate(rows, shape(family.values(rows), position, pulse))


def _send_every_family(views: list[tuple[Family, Rows]], index: Tensor, pulse: Tensor) -> Tensor:
    """Return the waveforms of rows whose families are `index`, (B, 1). One pass shapes the pulses of them all."""
    first = views[0][1]
    made = [family.values(rows) if family.values else first.points[..., :TAPS] for family, rows in views]
    count = max(x.shape[2] for x in made)
    values, position, sent = first.points.new_zeros(2, len(index), count), first.position * 0, first.depth * 0
    for number, ((family, rows), own) in enumerate(zip(views, made, strict=True)):
        if family.values:
            values = torch.where(index == number, F.pad(own, (0, count - own.shape[2])), values)
            at = rows.position * family.values_per_symbol
            position = torch.where(index == number, pair(at, at + family.stagger), position)
    shaped = shape(values, position, pulse)
    for number, (family, rows) in enumerate(views):
        sent = torch.where(index == number, family.modulate(rows, shaped), sent)
    return sent
