"""The MLP block in three launches forward and four backward. See gemm.py for its norm and residual.

A tile's left half is gates, and its right half the matching ups. By default backward computes them again, which moves
fewer bytes than reading them, and leaves 40% less to keep. Saving them spares that kernel two thirds of its FLOPs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rffm_kernels.triton import gemm
from rffm_kernels.triton.formulas import row_sums, swiglu, swiglu_gradients
from rffm_kernels.triton.gemm import halves, matmul, my_tile, my_tiles, normed_matmul, tile_indices
from rffm_kernels.triton.rows import read, read_halves, write_halves
from rffm_kernels.triton.tiles import tile_for
from rffm_kernels.variants import DEFAULT, Variant


@triton.jit(do_not_specialize=["tokens"])
def _project_swiglu(
    x, folded, squares_ptr, scales_ptr, hidden_ptr, gate_up_ptr, tokens, eps,
    D: tl.constexpr, F: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = COLUMNS // 2
    for i in tl.range(my_tiles(tokens, F, ROWS, HALF, PERSISTENT), flatten=PERSISTENT):
        first_row, across = my_tile(i, F, ROWS, HALF)
        projected, scale = normed_matmul(
            x, folded, squares_ptr, first_row, across, tokens, eps,
            F, D, PARTS, ROWS, COLUMNS, DEPTH, 2, PERSISTENT,
        )  # fmt: skip
        gate, up = halves(projected)
        row, column = tile_indices(first_row, across, ROWS, HALF)
        inside = (row < tokens) & (column < F)
        tl.store(scales_ptr + row, scale, (row < tokens) & (across == 0))
        tl.store(hidden_ptr + row * F + column, swiglu(gate, up), inside)
        if gate_up_ptr is not None:
            write_halves(gate_up_ptr + row * (2 * F) + column, gate, up, inside, F)


@triton.jit(do_not_specialize=["tokens"])
def _project_swiglu_backward(
    dy, down, x, folded, gate_up_ptr, scales_ptr, dprojected_ptr, dots_ptr, tokens, D: tl.constexpr, F: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = COLUMNS // 2
    for i in tl.range(my_tiles(tokens, F, ROWS, HALF, PERSISTENT), flatten=PERSISTENT):
        first_row, across = my_tile(i, F, ROWS, HALF)
        row, column = tile_indices(first_row, across, ROWS, HALF)
        at, live = row * (2 * F) + column, row < tokens
        scale, inside = read(scales_ptr + row, live), live & (column < F)
        if gate_up_ptr is None:
            gate, up = halves(matmul(x, folded, first_row, across, tokens, F, D, ROWS, COLUMNS, DEPTH, 2))
            gate, up = gate * scale, up * scale
        dhidden = matmul(dy, down, first_row, across, tokens, F, D, ROWS, HALF, DEPTH, 0)
        if gate_up_ptr is not None:
            gate, up = read_halves(gate_up_ptr + at, inside, F)
        dgate, dup = swiglu_gradients(dhidden, gate, up)
        write_halves(dprojected_ptr + at, dgate * scale, dup * scale, inside, F)
        tl.store(dots_ptr + row * ((F + HALF - 1) // HALF) + across, row_sums(dgate * gate + dup * up), live)


def mlp_block_kept(x: Tensor, weights: list[Tensor]) -> list[Tensor]:
    _, gate, up, down = weights
    return [*gemm.allocate_common(x, [gate, up], down), x.new_empty(x.shape[0], gate.shape[0])]


def mlp_block_forward(
    x: Tensor, squares: Tensor | None, weights: list[Tensor], eps: float, out: list[Tensor], variant: Variant = DEFAULT
) -> None:
    norm, gate, up, down = weights
    y, y_squares, scales, folded, cast_down, hidden, *saved = out
    squares = gemm.squares_of(x, squares)
    gemm.fold((gate, up), norm, down, folded, cast_down)
    tile = tile_for("project_swiglu", variant, x.dtype)
    operands = gemm.operands(tile, x, folded.unflatten(0, (2, -1)))
    tensors = *operands, squares, scales, hidden, saved[0] if saved else None
    sizes = len(x), eps, *down.shape, squares.shape[1]
    _project_swiglu[(gemm.programs(tile, x, len(folded)),)](*tensors, *sizes, **tile.options)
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
    _, scales, folded, cast_down, hidden, *saved = kept
    dx, dnorm, dstacked, ddown = out
    tile = tile_for("project_swiglu_backward", variant, x.dtype)
    dprojected = x.new_empty(len(x), len(folded))
    dots = x.new_empty(len(x), triton.cdiv(len(folded), tile.columns), dtype=torch.float32)
    operands = gemm.operands(tile._replace(columns=tile.columns // 2), dy, cast_down)
    gate_up = (None, None, *saved) if saved else (*gemm.operands(tile, x, folded.unflatten(0, (2, -1))), None)
    grid, tensors = (gemm.programs(tile, x, len(folded)),), (*operands, *gate_up, scales, dprojected, dots)
    _project_swiglu_backward[grid](*tensors, len(x), *cast_down.shape, **tile.options)
    gemm.weight_gradient(dy, hidden, ddown)
    gradients = dx, dnorm, dstacked
    gemm.project_norm_backward(dprojected, dots, dy, x, scales, (gate, up), norm, folded, gradients, variant)
