from torch import Tensor

from rffm_kernels.cpu import call, rows_and_width


def relu_moments(x: Tensor, mean: Tensor, variance: Tensor) -> None:
    call("relu_moments", x, mean, variance, *rows_and_width(x), writes=[mean, variance])


def relu_norm_forward(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float, of_batch: bool, y: Tensor
) -> None:
    call("relu_norm_forward", x, weight, bias, mean, (variance + eps).rsqrt(), y, *rows_and_width(x), writes=[y])


def relu_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, mean: Tensor, variance: Tensor, eps: float, of_batch: bool, *outs: Tensor
) -> None:
    inverse_deviation = (variance + eps).rsqrt()
    call("relu_norm_backward", dy, x, weight, mean, inverse_deviation, of_batch, *outs, *rows_and_width(x), writes=outs)
