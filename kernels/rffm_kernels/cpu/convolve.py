from collections.abc import Sequence

from torch import Tensor

from rffm_kernels.cpu import call


def _shape(x: Tensor, weight_shape: Sequence[int]) -> list[int]:
    """The Shape of convolve.cpp."""
    (batch, rows, length, _), (outputs, channels, height, taps) = x.shape, weight_shape
    return [batch * rows // height, height, length, channels, taps, outputs]


def convolve_forward(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> None:
    call("convolve", x, weight, bias, y, _shape(x, weight.shape), 1, writes=[y])


def convolve_input_gradient(dy: Tensor, weight: Tensor, dx: Tensor) -> None:
    """A convolution too, from outputs to channels with the taps reversed, and with a weight for each row of x."""
    banks = weight.permute(2, 1, 0, 3).flip(3).unsqueeze(3).contiguous()
    call("convolve", dy, banks, None, dx, _shape(dy, banks.shape[1:]), len(banks), writes=[dx])


def convolve_weight_gradient(dy: Tensor, x: Tensor, weight: Tensor, dweight: Tensor) -> None:
    call("convolve_weight_gradient", dy, x, dweight, _shape(x, weight.shape), writes=[dweight])
