import torch
from torch import Tensor

from rffm_kernels.reference import widen


def patch_errors(prediction: Tensor, target: Tensor, mask: Tensor, eps: float) -> Tensor:
    """Each row's sum of squared errors."""
    target = torch.where(mask, widen(target), 0)
    count = mask.sum(-1, keepdim=True).clamp_min(1)
    # The mean is summed in float64: a constant patch must normalize to exactly zero, and eps would magnify a residue.
    mean = (target.sum(-1, keepdim=True, dtype=torch.float64) / count).to(target.dtype)
    centered = torch.where(mask, target - mean, 0)
    normalized = centered * (centered.square().sum(-1, keepdim=True) / count + eps).rsqrt()
    return torch.where(mask, widen(prediction) - normalized, 0).square().sum(-1)
