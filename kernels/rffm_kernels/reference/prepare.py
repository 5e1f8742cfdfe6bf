import math

import torch
import torch.nn.functional as F
from torch import Tensor


def prepare_patches(patches: Tensor, lengths: Tensor, remove_carrier: bool) -> Tensor:
    i, q = patches.double().unflatten(-1, (-1, 2)).unbind(-1)  # squares may overflow or vanish in float32
    _, count, size = i.shape
    energy = (i * i + q * q).sum(-1, keepdim=True).cumsum(1)
    seen = torch.minimum(size * torch.arange(1, count + 1, device=i.device)[:, None], lengths[:, None, None])
    energy = torch.where(energy == 0, 1, energy)
    if remove_carrier:
        last_i, last_q = (F.pad(x.flatten(1), (1, 0))[:, :-1].view_as(x) for x in (i, q))
        lagged = i * last_i + q * last_q, q * last_i - i * last_q
        real, imaginary = ((x.sum(-1, keepdim=True).cumsum(1) / energy).float() for x in lagged)
        # Radians a sample. ONNX has its trigonometry in float32 alone, and no answer for atan2(0, 0).
        step = torch.atan2(imaginary, torch.where((real == 0) & (imaginary == 0), 1, real)).double()
        phase = (size * (step.cumsum(1) - step) + step * torch.arange(1, size + 1, device=i.device)) / math.tau
        angle = math.tau * (phase - phase.floor()).float()
        cos, sin = angle.cos(), angle.sin()
        i, q = i * cos + q * sin, q * cos - i * sin
    return (torch.stack([i, q], -1).flatten(2) * (seen / energy).sqrt()).float()
