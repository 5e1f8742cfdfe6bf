from collections.abc import Callable

import torch
from torch import Tensor


def _in_pieces(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """On a CPU, take a few rows at a time, so that the temporaries stay in cache."""

    def call(*buffers: Tensor) -> Tensor:
        if not buffers[0].is_cpu or torch.compiler.is_compiling():
            return function(*buffers)
        return torch.cat([function(*piece) for piece in zip(*(buffer.split(128) for buffer in buffers), strict=True)])

    return call


@_in_pieces
def squared_norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=1, dtype=torch.float64).square()


@_in_pieces
def adamw_update(parameters: Tensor, gradients: Tensor, means: Tensor, squares: Tensor, factors: Tensor) -> Tensor:
    active, scale, rate1, rate2, decay, step_size, correction, eps = factors[..., None].unbind(1)
    gradient = gradients * scale
    mean = means + rate1 * (gradient - means)
    square = squares + rate2 * (gradient.square() - squares)
    parameter = parameters * decay - step_size * mean / (square.sqrt() * correction + eps)
    for old, new in (parameters, parameter), (means, mean), (squares, square):
        old.copy_(torch.where(active != 0, new, old))
    return (active[:, 0] == 0) | (parameters.isfinite() & squares.isfinite()).all(1)
