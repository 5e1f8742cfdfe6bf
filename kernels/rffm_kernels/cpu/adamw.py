from torch import Tensor

from rffm_kernels.cpu import Exact, call


def squared_norms(x: Tensor, out: Tensor) -> None:
    call("squared_norms", x, Exact(out), *x.shape, writes=[])


def adamw_update(
    parameters: Tensor, gradients: Tensor, means: Tensor, squares: Tensor, factors: Tensor, finite: Tensor
) -> None:
    tensors = parameters, gradients, means, squares, factors, finite
    call("adamw_update", *tensors, *parameters.shape, writes=[parameters, means, squares])
