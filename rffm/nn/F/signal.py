"""What the functions and layers take as a signal."""

import torch
from torch import Tensor

from rffm.errors import ArgumentError


def as_signal(x: Tensor, more_axes: bool = False) -> Tensor:
    """Check the layout, and widen integers and 16-bit floats to float32, whose range holds their squares."""
    if not isinstance(x, Tensor) or x.is_complex():
        kind = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise ArgumentError(f"a signal is a real tensor, with I and Q along its third axis, not {kind}")
    axes_fit = x.dim() >= 4 if more_axes else x.dim() == 4
    if not torch.jit.is_tracing() and not (axes_fit and x.shape[2] == 2 and x.shape[3] > 0):
        raise ArgumentError(f"a signal has shape (batch, channel, 2, one or more samples), not {tuple(x.shape)}")
    return x if x.dtype == torch.float64 else x.float()
