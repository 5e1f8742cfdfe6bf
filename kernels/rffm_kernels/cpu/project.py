from torch import Tensor

from rffm_kernels.cpu import call, rows_and_width


def _sizes(x: Tensor, weights: list[Tensor]) -> tuple:
    return [weight.shape[0] for weight in weights], len(weights), *rows_and_width(x)


def project_forward(x: Tensor, weights: list[Tensor], outs: list[Tensor]) -> None:
    call("project_forward", x, weights, outs, *_sizes(x, weights), writes=outs)


def project_backward(douts: list[Tensor], x: Tensor, weights: list[Tensor], dx: Tensor, dweights: list[Tensor]) -> None:
    call("project_backward", douts, x, weights, dx, dweights, *_sizes(x, weights), writes=[dx, *dweights])
