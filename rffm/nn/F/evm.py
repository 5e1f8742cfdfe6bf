from torch import Tensor

from rffm.errors import ArgumentError
from rffm.nn.F.signal import as_signal


def evm(x: Tensor, y: Tensor) -> Tensor:
    """The error vector's magnitude at each sample, not normalized: two (B, C, 2, T) that broadcast, to (B, C, 1, T).

    Its gradient is zero where the signals are equal.
    """
    x, y = as_signal(x, more_axes=True), as_signal(y, more_axes=True)
    if x.dim() != y.dim() or any(1 != a != b != 1 for a, b in zip(x.shape, y.shape, strict=True)):
        raise ArgumentError(f"signals of shapes {tuple(x.shape)} and {tuple(y.shape)} cannot be compared")
    # The ReLU stops the root's infinite slope at zero. So would `vector_norm`, at 60 times the cost along this axis.
    return (x - y).square().sum(2, keepdim=True).relu_().sqrt()
