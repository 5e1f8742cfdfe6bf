"""attention_block.cpp divides the kept and the working memory among their uses."""

import torch
from torch import Tensor

from rffm_kernels.arena import empty
from rffm_kernels.cpu import call, precision
from rffm_kernels.cpu.attention import shape_of


def _memory(x: Tensor, weights: list[Tensor], pairs: int, more: int = 0) -> Tensor:
    """For each token, so many floats as its queries and keys have together, times `pairs`, and then `more`."""
    return empty(x, (x.shape[0] * (pairs * (weights[1].shape[0] + weights[2].shape[0]) + more),), torch.float32)


def _sizes(x: Tensor, weights: list[Tensor], offsets: Tensor, eps: float) -> tuple:
    queries, keys, head_width = (weights[i].shape[0] for i in (1, 2, 4))
    shape = shape_of(offsets, x.shape[0], queries // head_width, keys // head_width, head_width)
    return shape, x.shape[1], eps, precision(x)


def allocate_kept(x: Tensor, weights: list[Tensor]) -> list[Tensor]:
    return [_memory(x, weights, 2, more=weights[1].shape[0] // weights[4].shape[0])]


def attention_block_forward(
    x: Tensor,
    squares: Tensor | None,
    weights: list[Tensor],
    cos: Tensor,
    sin: Tensor,
    offsets: Tensor,
    eps: float,
    out: list[Tensor],
) -> None:
    work, sizes = _memory(x, weights, 1), _sizes(x, weights, offsets, eps)
    call("attention_block_forward", x, weights, cos, sin, offsets, *out, work, *sizes, writes=out)


def attention_block_backward(
    dy: Tensor,
    x: Tensor,
    weights: list[Tensor],
    constants: list[Tensor],
    kept: list[Tensor],
    eps: float,
    out: list[Tensor],
) -> None:
    work, sizes = _memory(x, weights, 3, more=x.shape[1]), _sizes(x, weights, constants[2], eps)
    call("attention_block_backward", dy, x, weights, *constants, *kept, out, work, *sizes, writes=out)
