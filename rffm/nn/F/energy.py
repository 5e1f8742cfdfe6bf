from torch import Tensor

from rffm.nn.F.signal import as_signal


def energy(x: Tensor, sps: float = 1.0) -> Tensor:
    """The mean of I² + Q² over time, times `sps` samples a symbol: (B, C, 2, T) to (B, C)."""
    return as_signal(x).square().mean((2, 3)) * (2 * sps)
