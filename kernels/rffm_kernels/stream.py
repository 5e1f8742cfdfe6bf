"""The residual stream, as it passes from block to block."""

from typing import NamedTuple

from torch import Tensor

SQUARES_WIDTH = 64  # a fused block sums squares over this many columns at a time


class Stream(NamedTuple):
    """A block leaves the next one whatever makes its norm cheapest. To change a stream, make a new `Stream(x)`."""

    residual: Tensor  # (T, D)
    update: Tensor | None = None  # (T, D), still to be added: the norm adds it as it reads
    squares: Tensor | None = None  # (T, parts) float32, with no gradient: each row sums to the residual's squared norm

    def value(self) -> Tensor:
        return self.residual if self.update is None else (self.residual + self.update).to(self.residual.dtype)
