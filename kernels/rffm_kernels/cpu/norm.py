from torch import Tensor

from rffm_kernels.cpu import call, rows_and_width


def add_rms_norm_forward(x: Tensor, update: Tensor | None, weight: Tensor, eps: float, *out: Tensor) -> None:
    call("add_rms_norm_forward", x, update, weight, *out, *rows_and_width(x), float(eps), writes=out)


def add_rms_norm_backward(
    dnormed: Tensor, dsummed: Tensor, summed: Tensor, weight: Tensor, eps: float, *out: Tensor
) -> None:
    sizes = rows_and_width(summed)
    call("add_rms_norm_backward", dnormed, dsummed, summed, weight, *out, *sizes, float(eps), writes=out)
