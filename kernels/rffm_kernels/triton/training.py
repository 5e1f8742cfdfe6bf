"""The loss, and AdamW with its finite checks."""

import triton
import triton.language as tl
from torch import Tensor

from rffm_kernels.triton.formulas import inverse_rms, row_sums
from rffm_kernels.triton.rows import Tiling, read, tile_at


@triton.jit(do_not_specialize=["rows"])
def _patch_errors(
    prediction_ptr, target_ptr, mask_ptr, derrors_ptr, out_ptr, rows, eps,
    E: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Write each row's squared error or, given that sum's gradient, the prediction's."""
    row, column, inside = tile_at(tl.program_id(0), rows, E, ROWS, COLUMNS)
    at = row * E + column
    valid = tl.load(mask_ptr + at, inside, other=0) != 0
    count = tl.maximum(row_sums(valid.to(tl.float32)), 1.0)
    target = tl.where(valid, read(target_ptr + at, inside), 0.0)
    mean = (row_sums(target.to(tl.float64)) / count).to(tl.float32)  # exact for a constant patch
    centered = tl.where(valid, target - mean, 0.0)
    normalized = centered * inverse_rms(row_sums(centered * centered), count, eps)
    error = tl.where(valid, read(prediction_ptr + at, inside) - normalized, 0.0)
    if derrors_ptr is None:
        tl.store(out_ptr + row, row_sums(error * error), row < rows)
    else:
        tl.store(out_ptr + at, 2 * read(derrors_ptr + row, row < rows) * error, inside)


def patch_errors_forward(prediction: Tensor, target: Tensor, mask: Tensor, eps: float, errors: Tensor) -> None:
    patch_errors_backward(None, prediction, target, mask, eps, errors)


def patch_errors_backward(
    derrors: Tensor | None, prediction: Tensor, target: Tensor, mask: Tensor, eps: float, out: Tensor
) -> None:
    width = mask.shape[-1]
    rows, tiling = mask.numel() // width, Tiling.of(width)
    _patch_errors[(tiling.tiles(rows),)](prediction, target, mask, derrors, out, rows, eps, width, **tiling.options)


# A program takes one row of the flat buffers.
@triton.jit
def _my_row(WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, COLUMNS), tl.arange(0, COLUMNS) < WIDTH


@triton.jit
def _sum_squares(x_ptr, out_ptr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    at, inside = _my_row(WIDTH, COLUMNS)
    x = read(x_ptr + at, inside).to(tl.float64)
    tl.store(out_ptr + tl.program_id(0), tl.sum(x * x))


@triton.jit
def _adamw(p_ptr, g_ptr, m_ptr, v_ptr, factors_ptr, finite_ptr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    factors = factors_ptr + 8 * tl.program_id(0)
    failures = 0
    if tl.load(factors) != 0:
        scale, rate1, rate2 = tl.load(factors + 1), tl.load(factors + 2), tl.load(factors + 3)
        decay, step_size = tl.load(factors + 4), tl.load(factors + 5)
        correction, eps = tl.load(factors + 6), tl.load(factors + 7)
        at, inside = _my_row(WIDTH, COLUMNS)
        g, m, v = read(g_ptr + at, inside) * scale, read(m_ptr + at, inside), read(v_ptr + at, inside)
        m += rate1 * (g - m)
        v += rate2 * (g * g - v)
        p = read(p_ptr + at, inside) * decay - step_size * m / (tl.sqrt(v) * correction + eps)
        p, v = p.to(p_ptr.dtype.element_ty), v.to(v_ptr.dtype.element_ty)
        tl.store(p_ptr + at, p, inside)
        tl.store(m_ptr + at, m, inside)
        tl.store(v_ptr + at, v, inside)
        # Compared, then counted: tl.max would skip a NaN.
        finite = (tl.abs(p.to(tl.float32)) < float("inf")) & (v.to(tl.float32) < float("inf"))
        failures = tl.sum((inside & ~finite).to(tl.int32))
    tl.store(finite_ptr + tl.program_id(0), failures == 0)


def _options(width: int) -> dict[str, int]:
    columns = triton.next_power_of_2(width)
    return {"WIDTH": width, "COLUMNS": columns, "num_warps": min(16, max(4, columns // 512))}


def squared_norms(x: Tensor, out: Tensor) -> None:
    _sum_squares[(len(x),)](x, out, **_options(x.shape[1]))


def adamw_update(
    parameters: Tensor, gradients: Tensor, means: Tensor, squares: Tensor, factors: Tensor, finite: Tensor
) -> None:
    _adamw[(len(finite),)](parameters, gradients, means, squares, factors, finite, **_options(parameters.shape[1]))
