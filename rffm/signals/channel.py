"""The impairments, in the order that a signal meets them: clock, fading, carrier, I/Q imbalance, noise, ADC."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rffm.config.impairments import Impairments
from rffm.errors import RffmError
from rffm.signals.draws import Stream, between, check_seeds, keys_of, normal, uniform
from rffm.signals.planes import LEAD, SINC, TAPS, energy, pair, planes_of, rows_at_once, shape, turned
from rffm.transfers import upload
from rffm_kernels.ops.registration import computed_once

FIELDS = tuple(Impairments.model_fields)  # their order picks each one's random number

ECHOES = 4
LAST_ECHO_DB = -10  # beside the first; the power falls exponentially with the delay

Drawn = dict[str, Tensor]  # for each field of Impairments that is on, its (B, 1) float64 values


def draw(keys: Tensor, impairments: Impairments) -> Drawn:
    ranges = {name: getattr(impairments, name) for name in FIELDS}
    fractions = uniform(keys, Stream.CHANNEL, len(ranges)).double().split(1, dim=1)
    return {name: between(ranges[name], x) for name, x in zip(ranges, fractions, strict=True) if ranges[name]}


def longest_delay(impairments: Impairments) -> int:
    return math.ceil(impairments.multipath_delay[1]) if impairments.multipath_delay else 0


def impair(
    samples: Tensor, seeds: Tensor, impairments: Impairments, lengths: Tensor | None = None, causal: bool = True
) -> Tensor:
    """Impair a batch of any gain: complex64 (B, S) or, for compiled code, float32 (B, 2, S) with I before Q.

    Past its length, a row counts as zeros, and comes back as zeros. If `causal`, noise follows the power so far: that
    of the whole row would tell a model of a burst to come. It never waits for a GPU.
    """
    check_seeds(seeds)
    if (samples.dtype, samples.shape[:-1]) not in ((torch.complex64, seeds.shape), (torch.float32, (len(seeds), 2))):
        raise RffmError(
            f"samples must be complex64 (B, S) or float32 (B, 2, S), with a row for each of the {len(seeds)} seeds, "
            f"not {samples.dtype} of shape {tuple(samples.shape)}"
        )
    keys, size, valid = keys_of(upload(seeds, samples.device), Stream.IMPAIR), samples.shape[-1], None
    planes = planes_of(samples) if samples.is_complex() else samples.transpose(0, 1)
    if lengths is not None:
        readable = lengths.is_cpu and not torch.compiler.is_compiling()
        if lengths.shape != seeds.shape or (readable and ((lengths < 0) | (lengths > size)).any()):
            raise RffmError(f"lengths must hold a number from 0 to {size} for each of the {len(seeds)} rows")
        valid = torch.arange(size, device=samples.device) < upload(lengths, samples.device)[:, None]
        planes = torch.where(valid, planes, 0)
    if samples.numel() and (drawn := draw(keys, impairments)):
        past, at_once, parts = longest_delay(impairments), rows_at_once(size, samples.device), []
        for first in range(0, len(seeds), at_once):
            rows = slice(first, first + at_once)
            values = {name: value[rows] for name, value in drawn.items()}
            peak = planes[:, rows].abs().amax((0, 2))[:, None]  # a real file's squares may not fit float32
            part = planes[:, rows] / torch.where(peak > 0, peak, 1)
            if impairments.clock_offset_ppm:
                part = _resample(part, values["clock_offset_ppm"], impairments.clock_offset_ppm[1])
            mask = None if valid is None else valid[rows]
            parts.append(receive(F.pad(part, (past, 0)), past, keys[rows], values, causal, mask) * peak)
        planes = torch.cat(parts, dim=1) if valid is None else torch.where(valid, torch.cat(parts, dim=1), 0)
    return torch.complex(*planes) if samples.is_complex() else planes.transpose(0, 1)


def receive(
    planes: Tensor, past: int, keys: Tensor, drawn: Drawn, causal: bool = False, valid: Tensor | None = None
) -> Tensor:
    """Apply every impairment after the clock offset. The first `past` samples only feed the echoes, and are dropped."""
    samples = planes.shape[2] - past
    if any(name in drawn for name in ("multipath_delay", "rician_k_db", "doppler")):
        planes = _fade(planes, past, keys, drawn)
    if any(name in drawn for name in ("phase_deg", "carrier_offset", "phase_noise_deg")):
        planes = turned(planes, _carrier(samples, keys, drawn))
    if "iq_gain_db" in drawn or "iq_phase_deg" in drawn:
        planes = _unbalance(planes, keys, drawn)
    if "snr_db" in drawn:
        if causal:
            power = planes.double().square().sum(0).cumsum(1) / (1 + _time(samples, planes.device))
        elif valid is None:
            power = energy(planes) / samples
        else:  # echoes run on into the padding
            power = energy(planes * valid) / valid.sum(1, keepdim=True).clamp_min(1)
        noise_rms = (power / _ratio(drawn["snr_db"])).sqrt().float()
        planes = normal(keys, Stream.NOISE, samples).mul_(noise_rms).add_(planes)
    if "adc_headroom_db" in drawn:
        planes = _digitize(planes, drawn["adc_headroom_db"])
    return planes


def _digitize(planes: Tensor, headroom_db: Tensor) -> Tensor:
    """Round I and Q to the 256 levels of an 8-bit ADC, and clip them at its full scale."""
    step = (planes.abs().amax((0, 2))[:, None] * _ratio(headroom_db / 2).float() / 128).clamp_min(1e-30)
    return (planes / step).floor().clamp(-128, 127).add(0.5) * step


def _ratio(decibels: Tensor) -> Tensor:
    return (decibels * (math.log(10) / 10)).exp()


def _time(samples: int, device: torch.device) -> Tensor:
    return torch.arange(samples, dtype=torch.float64, device=device)


def _resample(planes: Tensor, ppm: Tensor, most_ppm: float) -> Tensor:
    samples = planes.shape[2]
    beyond = TAPS - LEAD + math.ceil(samples * max(most_ppm, 0) * 1e-6)
    return shape(F.pad(planes, (LEAD, beyond)), _time(samples, planes.device) * (1 + 1e-6 * ppm), SINC)


def _fade(planes: Tensor, past: int, keys: Tensor, drawn: Drawn) -> Tensor:
    """Sum a direct path and ECHOES Rayleigh ones, whose powers add up to 1 on average."""
    samples = planes.shape[2] - past
    lateness, strength, phases, bearing = uniform(keys, Stream.PATHS, 4 * ECHOES).double().chunk(4, dim=1)
    lateness = F.pad(F.pad(lateness[:, 1:-1], (1, 0)), (0, 1), value=1)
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
        walk = computed_once(steps[:, :samples].double().cumsum(1))  # torch 2.11 fails to fuse a scan with what follows
        cycles = cycles + walk * (drawn["phase_noise_deg"] * (math.sqrt(2) / 360))
    return cycles


def _unbalance(planes: Tensor, keys: Tensor, drawn: Drawn) -> Tensor:
    off = torch.zeros_like(keys, dtype=torch.float64)
    gain, lean = _ratio(drawn.get("iq_gain_db", off) / 4), drawn.get("iq_phase_deg", off).deg2rad()
    i, q = planes
    return pair(i * gain.float(), q * (lean.cos() / gain).float() + i * (lean.sin() / gain).float())
