"""The MLP block in three launches forward and four backward. See gemm.py for its norm and residual.

A tile's left half is gates, and its right half the matching ups. They are never stored: backward computes them again,
which moves fewer bytes than reading them, and leaves 40% less to keep for each layer.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rffm_kernels.triton import gemm
from rffm_kernels.triton.formulas import row_sums, swiglu, swiglu_gradients
from rffm_kernels.triton.gemm import halves, my_tile, norm_scales, product
from rffm_kernels.triton.rows import read, write_halves
from rffm_kernels.triton.tiles import tile_for
from rffm_kernels.variants import DEFAULT, Variant


@triton.jit
def _gates_and_ups(
    x_ptr, folded_ptr, row, live, across, D: tl.constexpr, F: tl.constexpr, HALF: tl.constexpr, DEPTH: tl.constexpr
):  # fmt: skip
    both = tl.arange(0, 2 * HALF)[None, :]
    column = across * HALF + both % HALF
    return halves(product(x_ptr + row * D, live, folded_ptr + (both // HALF * F + column) * D, column < F, D, 1, DEPTH))


@triton.jit(do_not_specialize=["tokens"])
def _project_swiglu(
    x_ptr, squares_ptr, folded_ptr, scales_ptr, hidden_ptr, tokens, eps,
    D: tl.constexpr, F: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = COLUMNS // 2
    first_row, across = my_tile(tl.program_id(0), F, ROWS, HALF)
    row, column = first_row + tl.arange(0, ROWS)[:, None], across * HALF + tl.arange(0, HALF)[None, :]
    live = row < tokens
    scale = norm_scales(squares_ptr, scales_ptr, row, live, across == 0, eps, D, PARTS)
    gate, up = _gates_and_ups(x_ptr, folded_ptr, row, live, across, D, F, HALF, DEPTH)
    tl.store(hidden_ptr + row * F + column, swiglu(gate * scale, up * scale), live & (column < F))


@triton.jit(do_not_specialize=["tokens"])
def _project_swiglu_backward(
    dy_ptr, down_ptr, x_ptr, scales_ptr, folded_ptr, dproduct_ptr, dots_ptr, tokens,
    D: tl.constexpr, F: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = COLUMNS // 2
    first_row, across = my_tile(tl.program_id(0), F, ROWS, HALF)
    row, column = first_row + tl.arange(0, ROWS)[:, None], across * HALF + tl.arange(0, HALF)[None, :]
    live = row < tokens
    scale = read(scales_ptr + row, live)
    gate, up = _gates_and_ups(x_ptr, folded_ptr, row, live, across, D, F, HALF, DEPTH)
    dhidden = product(dy_ptr + row * D, live, down_ptr + column, column < F, D, F, DEPTH)
    dgate, dup = swiglu_gradients(dhidden * scale, gate * scale, up * scale)
    write_halves(dproduct_ptr + row * (2 * F) + column, dgate, dup, live & (column < F), F)
    tl.store(dots_ptr + row * ((F + HALF - 1) // HALF) + across, row_sums(dgate * gate + dup * up), live)


def mlp_block_kept(x: Tensor, weights: list[Tensor]) -> list[Tensor]:
    _, gate, up, down = weights
    return [*gemm.allocate_common(x, [gate, up], down), x.new_empty(x.shape[0], gate.shape[0])]


def mlp_block_forward(
    x: Tensor, squares: Tensor | None, weights: list[Tensor], eps: float, out: list[Tensor], variant: Variant = DEFAULT
) -> None:
    norm, gate, up, down = weights
    y, y_squares, scales, folded, cast_down, hidden = out
    squares = gemm.squares_of(x, squares)
    gemm.fold((gate, up), norm, down, folded, cast_down)
    tile = tile_for("project_swiglu", variant, x.dtype)
    grid = (gemm.tiles_of(tile, len(x), len(folded)),)
    sizes = len(x), eps, *down.shape, squares.shape[1]
    _project_swiglu[grid](x, squares, folded, scales, hidden, *sizes, DEPTH=tile.depth, **tile.options)
    gemm.project_residual(hidden, cast_down, x, y, y_squares, variant)


def mlp_block_backward(
    dy: Tensor,
    x: Tensor,
    weights: list[Tensor],
    kept: list[Tensor],
    eps: float,
    out: list[Tensor],
    variant: Variant = DEFAULT,
) -> None:
    norm, gate, up, _ = weights
    _, scales, folded, cast_down, hidden = kept
    dx, dnorm, dstacked, ddown = out
    tile = tile_for("project_swiglu_backward", variant, x.dtype)
    dproduct = x.new_empty(len(x), len(folded))
    dots = x.new_empty(len(x), triton.cdiv(len(folded), tile.columns), dtype=torch.float32)
    grid = (gemm.tiles_of(tile, *dproduct.shape),)
    tensors = dy, cast_down, x, scales, folded, dproduct, dots
    _project_swiglu_backward[grid](*tensors, len(x), *cast_down.shape, DEPTH=tile.depth, **tile.options)
    gemm.weight_gradient(dy, hidden, ddown)
    gemm.project_norm_backward(dproduct, dots, dy, x, scales, (gate, up), norm, folded, (dx, dnorm, dstacked), variant)
