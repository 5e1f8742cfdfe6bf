from torch import Tensor, nn

from rffm.errors import ArgumentError


class Flatten(nn.Module):
    """(B, C, IQ, T) to (B, C * IQ * T) for a linear layer.

    With `preserve_time`, to (B, T, IQ * C) for a recurrent one: every channel's I, then every channel's Q.
    """

    def __init__(self, preserve_time: bool = False) -> None:
        super().__init__()
        self.preserve_time = preserve_time

    def forward(self, x: Tensor) -> Tensor:
        if self.preserve_time:
            if x.dim() != 4:
                raise ArgumentError(f"preserving time takes shape (batch, channel, I/Q, time), not {tuple(x.shape)}")
            return x.transpose(1, 3).flatten(2)
        if x.dim() < 2:
            raise ArgumentError(f"flattening takes a batch axis and at least one more, not shape {tuple(x.shape)}")
        return x.flatten(1)

    def extra_repr(self) -> str:
        return f"preserve_time={self.preserve_time}"
