from torch import Tensor, nn

from rffm.nn.F.signal import as_signal


class PowerNormalization(nn.Module):
    """Scale each example and channel of (B, C, 2, T) so that the mean of I² + Q² is 1. Silence stays zero."""

    def forward(self, x: Tensor) -> Tensor:
        signal = as_signal(x)
        # Dividing by the peak first keeps the squares in range at any gain. The result does not depend on it.
        peak = signal.detach().abs().amax((2, 3), keepdim=True)
        silent = peak == 0
        signal = signal / peak.masked_fill(silent, 1)
        per_rail = (signal * signal).mean((2, 3), keepdim=True)
        signal = signal * (per_rail + per_rail).masked_fill(silent, 1).rsqrt()
        return signal.to(x.dtype) if x.is_floating_point() else signal
