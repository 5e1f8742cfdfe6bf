from torch import Tensor

from rffm_kernels.cpu import call, rows_and_width


def patch_errors_forward(prediction: Tensor, target: Tensor, mask: Tensor, eps: float, *out: Tensor) -> None:
    call("patch_errors_forward", prediction, target, mask, *out, *rows_and_width(mask), float(eps), writes=out)


def patch_errors_backward(
    derrors: Tensor, prediction: Tensor, target: Tensor, mask: Tensor, eps: float, *out: Tensor
) -> None:
    sizes = rows_and_width(mask)
    call("patch_errors_backward", derrors, prediction, target, mask, *out, *sizes, float(eps), writes=out)
