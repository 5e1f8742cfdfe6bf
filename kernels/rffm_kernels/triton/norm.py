import torch
import triton
import triton.language as tl
from torch import Tensor

from rffm_kernels.triton.formulas import inverse_rms, norm_gradient, row_sums
from rffm_kernels.triton.rows import Tiling, read, tile_at


@triton.jit(do_not_specialize=["rows"])
def _norm_forward(
    x_ptr, update_ptr, weight_ptr, normed_ptr, summed_ptr, rows, eps,
    D: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, inside = tile_at(tl.program_id(0), rows, D, ROWS, COLUMNS)
    at = row * D + column
    x = read(x_ptr + at, inside)
    if update_ptr is not None:
        x += read(update_ptr + at, inside)
    summed = x.to(summed_ptr.dtype.element_ty)
    tl.store(summed_ptr + at, summed, inside)
    x = summed.to(tl.float32)  # normalize what the backward pass will read
    unit = x * inverse_rms(row_sums(x * x), D, eps)
    tl.store(normed_ptr + at, unit * read(weight_ptr + column, column < D), inside)


@triton.jit(do_not_specialize=["rows"])
def _norm_backward(
    dnormed_ptr, dsummed_ptr, summed_ptr, weight_ptr, dx_ptr, partial_ptr, rows, eps,
    D: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, COLUMNS)
    weight = read(weight_ptr + columns, columns < D)[None, :]
    dweight = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row, column, inside = tile_at(tile, rows, D, ROWS, COLUMNS)
        at = row * D + column
        x = read(summed_ptr + at, inside)
        scale = tl.where(row < rows, inverse_rms(row_sums(x * x), D, eps), 0.0)
        dy = read(dnormed_ptr + at, inside) * scale
        dx = norm_gradient(dy * weight, x, scale, row_sums(dy * x * weight), D)
        tl.store(dx_ptr + at, dx + read(dsummed_ptr + at, inside), inside)
        dweight += dy * x
    tl.store(partial_ptr + tl.program_id(0) * D + columns, tl.sum(dweight, axis=0), columns < D)


def add_rms_norm_forward(x: Tensor, update: Tensor | None, weight: Tensor, eps: float, *out: Tensor) -> None:
    width = x.shape[-1]
    rows, tiling = x.numel() // width, Tiling.of(width)
    _norm_forward[(tiling.tiles(rows),)](x, update, weight, *out, rows, eps, width, **tiling.options)


def add_rms_norm_backward(
    dnormed: Tensor, dsummed: Tensor, summed: Tensor, weight: Tensor, eps: float, dx: Tensor, dweight: Tensor
) -> None:
    width = summed.shape[-1]
    rows, tiling = summed.numel() // width, Tiling.of(width)
    partial = summed.new_empty(tiling.summing_programs(rows), width, dtype=torch.float32)
    _norm_backward[(len(partial),)](dnormed, dsummed, summed, weight, dx, partial, rows, eps, width, **tiling.options)
    dweight.copy_(partial.sum(0))
