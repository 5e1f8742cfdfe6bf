from torch import Tensor

from rffm_kernels.cpu import Exact, call


def norms(tensors: list[Tensor], out: Tensor) -> None:
    call("norms", tensors, [tensor.numel() for tensor in tensors], Exact(out), len(tensors), writes=[])


def adamw_update(
    parameters: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    settings: Tensor,
    gradient_scale: Tensor,
    proceed: Tensor,
    finite: Tensor,
) -> None:
    lists = parameters, gradients, means, squares, steps, [parameter.numel() for parameter in parameters]
    scalars = Exact(settings), gradient_scale, proceed
    call("adamw_update", *lists, *scalars, finite, len(parameters), writes=parameters + means + squares)
