"""A program takes one row of the flat buffers."""

import triton
import triton.language as tl
from torch import Tensor

from rffm_kernels.triton.rows import read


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
