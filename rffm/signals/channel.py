"""The impairments, in the order that a signal meets them: clock, fading, carrier, I/Q imbalance, noise."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rffm.config.impairments import Impairments
from rffm.errors import RffmError
from rffm.signals.draws import Stream, between, keys_of, normal, uniform
from rffm.signals.planes import LEAD, SINC, TAPS, energy, planes_of, rows_at_once, shape, turned

ECHOES = 4
LAST_ECHO_DB = -10  # beside the first; the power falls exponentially with the delay

Drawn = dict[str, Tensor]  # for each field of Impairments that is on, its (B, 1) float64 values


def draw(keys: Tensor, impairments: Impairments) -> Drawn:
    shares = uniform(keys, Stream.CHANNEL, len(Impairments.model_fields)).double().split(1, dim=1)
    return {name: between(ends, share) for (name, ends), share in zip(impairments, shares, strict=True) if ends}


def longest_delay(impairments: Impairments) -> int:
    return math.ceil(impairments.multipath_delay[1]) if impairments.multipath_delay else 0


def impair(
    samples: Tensor, seeds: Tensor, impairments: Impairments, lengths: Tensor | None = None, causal: bool = True
) -> Tensor:
    """Impair a (B, S) complex64 batch of any gain. Past its length, a row counts as zeros, and comes back as zeros.

    If `causal`, noise follows the power so far. That of the whole row would tell a model of a burst to come.
    """
    keys = keys_of(seeds, Stream.IMPAIR).to(samples.device)
    if samples.dtype != torch.complex64 or samples.ndim != 2 or len(samples) != len(seeds):
        found = f"{samples.dtype} of shape {tuple(samples.shape)}"
        raise RffmError(f"samples must be complex64, with a row for each of the {len(seeds)} seeds, not {found}")
    size, valid = samples.shape[1], None
    if lengths is not None:
        if lengths.shape != seeds.shape or ((lengths < 0) | (lengths > size)).any():
            raise RffmError(f"lengths must hold a number from 0 to {size} for each of the {len(seeds)} rows")
        valid = torch.arange(size, device=samples.device) < lengths.to(samples.device)[:, None]
        samples = torch.where(valid, samples, 0)
    if not impairments or not samples.numel():
        return samples

    drawn, past, at_once = draw(keys, impairments), longest_delay(impairments), rows_at_once(size, samples.device)
    impaired = samples.new_empty(samples.shape)
    for first in range(0, len(samples), at_once):
        part = slice(first, first + at_once)
        values = {name: value[part] for name, value in drawn.items()}
        planes = planes_of(samples[part])
        peak = planes.abs().amax((0, 2))[:, None]  # a real file's squares may not fit float32
        planes = planes / torch.where(peak > 0, peak, 1)
        if impairments.clock_offset_ppm:
            planes = _resample(planes, values["clock_offset_ppm"], impairments.clock_offset_ppm[1])
        planes = receive(
            F.pad(planes, (past, 0)), past, keys[part], values, causal, None if valid is None else valid[part]
        )
        impaired[part] = torch.complex(*(planes * peak))
    return impaired if valid is None else torch.where(valid, impaired, 0)


def receive(
    planes: Tensor, past: int, keys: Tensor, drawn: Drawn, causal: bool = False, valid: Tensor | None = None
) -> Tensor:
    """All that follows the clock. The first `past` samples only feed the echoes, and are dropped."""
    samples = planes.shape[2] - past
    if drawn.keys() & {"multipath_delay", "rician_k_db", "doppler"}:
        planes = _fade(planes, past, keys, drawn)
    if drawn.keys() & {"phase_deg", "carrier_offset", "phase_noise_deg"}:
        planes = turned(planes, _carrier(samples, keys, drawn))
    if drawn.keys() & {"iq_gain_db", "iq_phase_deg"}:
        planes = _unbalance(planes, keys, drawn)
    if "snr_db" in drawn:
        if causal:
            power = planes.double().square().sum(0).cumsum(1) / (1 + _time(samples, planes.device))
        elif valid is None:
            power = energy(planes) / samples
        else:  # echoes run on into the padding
            power = energy(planes * valid) / valid.sum(1, keepdim=True).clamp_min(1)
        deviation = (power / _ratio(drawn["snr_db"])).sqrt().float()
        planes = normal(keys, Stream.NOISE, samples).mul_(deviation).add_(planes)
    return planes


def _ratio(decibels: Tensor) -> Tensor:
    return (decibels * (math.log(10) / 10)).exp()


def _time(samples: int, device: torch.device) -> Tensor:
    return torch.arange(samples, dtype=torch.float64, device=device)


def _resample(planes: Tensor, ppm: Tensor, most_ppm: float) -> Tensor:
    samples = planes.shape[2]
    beyond = TAPS - LEAD + math.ceil(samples * max(most_ppm, 0) * 1e-6)
    return shape(F.pad(planes, (LEAD, beyond)), _time(samples, planes.device) * (1 + 1e-6 * ppm), SINC)


def _fade(planes: Tensor, past: int, keys: Tensor, drawn: Drawn) -> Tensor:
    """A direct path and ECHOES Rayleigh ones, whose powers add up to 1 on average."""
    samples = planes.shape[2] - past
    lateness, strength, phases, bearing = uniform(keys, Stream.PATHS, 4 * ECHOES).double().chunk(4, dim=1)
    lateness[:, 0], lateness[:, -1] = 0, 1
    direct = _ratio(drawn["rician_k_db"]) if "rician_k_db" in drawn else torch.zeros_like(keys, dtype=torch.float64)
    profile = _ratio(LAST_ECHO_DB * lateness)
    gains = (-(1 - strength).log() * profile / (profile.sum(1, keepdim=True) * (1 + direct))).sqrt().float()
    starts = past - (lateness * drawn.get("multipath_delay", 0.0)).round().long()
    shifts = (2 * math.pi * bearing).cos() * drawn.get("doppler", 0.0)  # Clarke's model: from any side alike

    faded = planes[..., past:] * (direct / (1 + direct)).sqrt().float()
    delayed, rows = planes.unfold(2, samples, 1), torch.arange(len(keys), device=keys.device)
    time = _time(samples if "doppler" in drawn else 1, keys.device)
    for gain, start, shift, phase in zip(gains.T, starts.T, shifts.T, phases.T, strict=True):
        faded += turned(delayed[:, rows, start].mul_(gain[:, None]), (time * shift[:, None]).add_(phase[:, None]))
    return faded


def _carrier(samples: int, keys: Tensor, drawn: Drawn) -> Tensor:
    cycles = _time(samples, keys.device) * drawn.get("carrier_offset", 0.0) + drawn.get("phase_deg", 0.0) / 360
    if "phase_noise_deg" in drawn:
        steps = torch.stack(normal(keys, Stream.PHASE_NOISE, math.ceil(samples / 2)).unbind(), dim=2).flatten(1)
        cycles = cycles + steps[:, :samples].double().cumsum(1) * (drawn["phase_noise_deg"] * (math.sqrt(2) / 360))
    return cycles


def _unbalance(planes: Tensor, keys: Tensor, drawn: Drawn) -> Tensor:
    off = torch.zeros_like(keys, dtype=torch.float64)
    gain, lean = _ratio(drawn.get("iq_gain_db", off) / 4), drawn.get("iq_phase_deg", off).deg2rad()
    i, q = planes
    return torch.stack([i * gain.float(), q * (lean.cos() / gain).float() + i * (lean.sin() / gain).float()])
