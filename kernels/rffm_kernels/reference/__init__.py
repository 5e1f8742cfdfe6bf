"""Eager PyTorch: the definition of each op, and the fallback. Autograd gives the backward passes."""

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """Arithmetic runs in float32, or in float64 for tensors that have it."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
