"""The preparation of I/Q patches. Each statistic is a running sum over patches 0 to i, of shape (B, N, 1)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rffm_kernels.torch_internals import is_traced

# A mean starts to count as a DC offset at this F statistic, and counts in full at twice that. A running mean is tested
# at every patch, so it needs more: noise passes about 3 tests in 10,000.
WINDOW_F, RUNNING_F = 3.0, 8.0


def element_mask(patches: Tensor, lengths: Tensor) -> Tensor:
    _, count, width = patches.shape
    return torch.arange(count * width, device=patches.device).view(count, width) < 2 * lengths[:, None, None]


def _planes(patches: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return I and Q in float64, since squares may overflow or vanish in float32, and each patch's valid samples."""
    i, q = torch.where(element_mask(patches, lengths), patches.double(), 0).unflatten(-1, (-1, 2)).unbind(-1)
    firsts = i.shape[2] * torch.arange(i.shape[1], device=i.device)[:, None]
    return i, q, (lengths[:, None, None] - firsts).clamp(0, i.shape[2]).double()


def _running(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True).cumsum(1)


def _dc(i: Tensor, q: Tensor, valid: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the running mean of I and of Q, and the fraction of it that is taken for a receiver's DC offset."""
    n = _running(valid).clamp_min(1)
    mean_i, mean_q, power = _running(i) / n, _running(q) / n, _running(i * i + q * q) / n
    line = mean_i * mean_i + mean_q * mean_q
    varies = power - line > 1e-10 * power
    variance = torch.where(varies, power - line, 1)
    # Any signal has some mean by chance. An F test tells an offset, against the spread of the patches' own means or,
    # if that is larger, the spread that white noise would give them.
    between = _running((i.sum(-1, keepdim=True) ** 2 + q.sum(-1, keepdim=True) ** 2) / valid.clamp_min(1)) / n - line
    f = (_running(valid.clamp_max(1)) - 1) * line / torch.maximum(between, variance / i.shape[2])
    # Sidebands that mirror each other about 0 Hz make the rest noncircular: the mean is then the signal's carrier.
    real = (_running(i * i - q * q) / n - mean_i * mean_i + mean_q * mean_q) / variance
    imaginary = 2 * (_running(i * q) / n - mean_i * mean_q) / variance
    noncircular = real * real + imaginary * imaginary - 6 / n  # noise alone reaches 6 / n
    return mean_i, mean_q, varies * (f / threshold - 1).clamp(0, 1) * ((0.08 - noncircular) / 0.06).clamp(0, 1)


def dc_offset(patches: Tensor, lengths: Tensor) -> Tensor:
    mean_i, mean_q, fraction = _dc(*_planes(patches, lengths), WINDOW_F)
    return (torch.cat([mean_i, mean_q], -1) * fraction)[:, -1].float()


def prepare_patches(patches: Tensor, lengths: Tensor, remove_carrier: bool, remove_dc: bool) -> Tensor:
    i, q, valid = _planes(patches, lengths)
    n, size = _running(valid), i.shape[2]
    last_i, last_q = (F.pad(x.flatten(1), (1, 0))[:, :-1].view_as(x) for x in (i, q))
    energy, lagged = _running(i * i + q * q), [_running(i * last_i + q * last_q), _running(q * last_i - i * last_q)]
    if remove_dc:
        mean_i, mean_q, fraction = _dc(i, q, valid, RUNNING_F)
        removed = (mean_i * mean_i + mean_q * mean_q) * fraction * (2 - fraction)  # power
        i, q = i - fraction * mean_i, q - fraction * mean_q
        energy, lagged[0] = energy - n * removed, lagged[0] - (n - 1) * removed
    energy = torch.where(energy == 0, 1, energy)
    if remove_carrier:
        real, imaginary = ((x / energy).float() if is_traced() else x for x in lagged)
        # Radians a sample. ONNX has its trigonometry in float32 alone, and no answer for atan2(0, 0).
        step = torch.atan2(imaginary, torch.where((real == 0) & (imaginary == 0), 1, real)).double()
        phase = (size * (step.cumsum(1) - step) + step * torch.arange(1, size + 1, device=i.device)) / math.tau
        angle = math.tau * (phase - phase.floor()).float()
        cos, sin = angle.cos(), angle.sin()
        i, q = i * cos + q * sin, q * cos - i * sin
    scaled = (torch.stack([i, q], -1).flatten(2) * (n / energy).sqrt()).float()
    return torch.where(element_mask(patches, lengths), scaled, 0)
