from torch import Tensor

from rffm_kernels.arena import empty
from rffm_kernels.cpu import call


def _shape(x: Tensor, height: int, taps: int, outputs: int) -> list[int]:
    """The Shape of convolve.cpp."""
    batch, rows, length, channels = x.shape
    return [batch * rows // height, height, length, channels, taps, outputs]


def convolve_forward(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> None:
    outputs, _, height, taps = weight.shape
    filters = weight.permute(2, 3, 1, 0).contiguous()
    call("convolve", x, filters, bias, y, _shape(x, height, taps, outputs), 1, writes=[y])


def convolve_input_gradient(dy: Tensor, weight: Tensor, dx: Tensor) -> None:
    """A convolution too, with the taps reversed, and a bank of filters for each row of x."""
    _, channels, height, taps = weight.shape
    filters = weight.permute(2, 3, 0, 1).contiguous().flip(1)
    call("convolve", dy, filters, None, dx, _shape(dy, 1, taps, channels), height, writes=[dx])


def convolve_weight_gradient(dy: Tensor, x: Tensor, weight: Tensor, dweight: Tensor) -> None:
    outputs, channels, height, taps = weight.shape
    dfilters = empty(weight, (height, taps, channels, outputs))
    call("convolve_filter_gradient", dy, x, dfilters, _shape(x, height, taps, outputs), writes=[dfilters])
    dweight.copy_(dfilters.permute(3, 2, 0, 1))
