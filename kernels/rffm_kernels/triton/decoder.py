"""The row kernels of an unfused layer: RMSNorm, QK-Norm with RoPE, and SwiGLU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rffm_kernels.triton.formulas import (
    inverse_rms,
    norm_gradient,
    norm_rope,
    norm_rope_gradients,
    row_sums,
    swiglu,
    swiglu_gradients,
)
from rffm_kernels.triton.rows import TILE, Tiling, read, read_halves, tile_at, write_halves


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


# A row is one head of one token, held as its two halves. One launch serves q and k: the first programs take q.
@triton.jit
def _rope_forward_tile(
    x_ptr, weight_ptr, cos_ptr, sin_ptr, y_ptr, tile, tokens, eps,
    HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, inside = tile_at(tile, tokens * HEADS, HALF, ROWS, COLUMNS)
    at, angle = row * (2 * HALF) + column, row // HEADS * HALF + column
    a, b = read_halves(x_ptr + at, inside, HALF)
    gain_a, gain_b = read_halves(weight_ptr + column, column < HALF, HALF)
    cos, sin = read(cos_ptr + angle, inside), read(sin_ptr + angle, inside)
    a, b = norm_rope(a, b, gain_a, gain_b, cos, sin, 2 * HALF, eps)
    write_halves(y_ptr + at, a, b, inside, HALF)


@triton.jit
def _rope_backward_tiles(
    dy_ptr, x_ptr, weight_ptr, cos_ptr, sin_ptr, dx_ptr, partial_ptr, program, programs, tokens, eps,
    HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, COLUMNS)
    gain_a, gain_b = read_halves(weight_ptr + columns[None, :], columns[None, :] < HALF, HALF)
    total_a, total_b = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(program, tl.cdiv(tokens * HEADS, ROWS), programs):
        row, column, inside = tile_at(tile, tokens * HEADS, HALF, ROWS, COLUMNS)
        at, angle, live = row * (2 * HALF) + column, row // HEADS * HALF + column, row < tokens * HEADS
        a, b = read_halves(x_ptr + at, inside, HALF)
        da, db = read_halves(dy_ptr + at, inside, HALF)
        cos, sin = read(cos_ptr + angle, inside), read(sin_ptr + angle, inside)
        da, db, dgain_a, dgain_b = norm_rope_gradients(da, db, a, b, gain_a, gain_b, cos, sin, live, 2 * HALF, eps)
        write_halves(dx_ptr + at, da, db, inside, HALF)
        total_a += dgain_a
        total_b += dgain_b
    partial_ptr += tl.program_id(0) * (2 * HALF) + columns
    write_halves(partial_ptr, tl.sum(total_a, axis=0), tl.sum(total_b, axis=0), columns < HALF, HALF)


@triton.jit(do_not_specialize=["q_programs", "tokens"])
def _rope_forward(
    q, k, q_weight, k_weight, cos, sin, q_out, k_out, q_programs, tokens, eps,
    HQ: tl.constexpr, HKV: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    if program < q_programs:
        _rope_forward_tile(q, q_weight, cos, sin, q_out, program, tokens, eps, HQ, HALF, ROWS, COLUMNS)
    else:
        _rope_forward_tile(k, k_weight, cos, sin, k_out, program - q_programs, tokens, eps, HKV, HALF, ROWS, COLUMNS)


@triton.jit(do_not_specialize=["q_programs", "tokens"])
def _rope_backward(
    dq_out, dk_out, q, k, q_weight, k_weight, cos, sin, dq, dk, partial, q_programs, tokens, eps,
    HQ: tl.constexpr, HKV: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    program, k_programs = tl.program_id(0), tl.num_programs(0) - q_programs
    if program < q_programs:
        _rope_backward_tiles(
            dq_out, q, q_weight, cos, sin, dq, partial, program, q_programs, tokens, eps, HQ, HALF, ROWS, COLUMNS
        )
    else:
        program -= q_programs
        _rope_backward_tiles(
            dk_out, k, k_weight, cos, sin, dk, partial, program, k_programs, tokens, eps, HKV, HALF, ROWS, COLUMNS
        )


def qk_norm_rope_forward(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float, *out: Tensor
) -> None:
    (tokens, query_heads, width), kv_heads = q.shape, k.shape[1]
    tiling = Tiling.of(width // 2, TILE // 2)
    q_programs, k_programs = tiling.tiles(tokens * query_heads), tiling.tiles(tokens * kv_heads)
    sizes = q_programs, tokens, eps, query_heads, kv_heads, width // 2
    _rope_forward[(q_programs + k_programs,)](q, k, q_weight, k_weight, cos, sin, *out, *sizes, **tiling.options)


def qk_norm_rope_backward(
    dq_out: Tensor,
    dk_out: Tensor,
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    *out: Tensor,
) -> None:
    dq, dk, dq_weight, dk_weight = out
    (tokens, query_heads, width), kv_heads = q.shape, k.shape[1]
    tiling = Tiling.of(width // 2, TILE // 2)
    q_programs, k_programs = tiling.summing_programs(tokens * query_heads), tiling.summing_programs(tokens * kv_heads)
    partial = q.new_empty(q_programs + k_programs, width, dtype=torch.float32)
    tensors = dq_out, dk_out, q, k, q_weight, k_weight, cos, sin, dq, dk, partial
    sizes = q_programs, tokens, eps, query_heads, kv_heads, width // 2
    _rope_backward[(len(partial),)](*tensors, *sizes, **tiling.options)
    dq_weight.copy_(partial[:q_programs].sum(0))
    dk_weight.copy_(partial[q_programs:].sum(0))


@triton.jit
def _swiglu_forward(gate_ptr, up_ptr, out_ptr, size, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, swiglu(read(gate_ptr + at, at < size), read(up_ptr + at, at < size)), at < size)


@triton.jit
def _swiglu_backward(dout_ptr, gate_ptr, up_ptr, dgate_ptr, dup_ptr, size, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    dout, gate, up = read(dout_ptr + at, at < size), read(gate_ptr + at, at < size), read(up_ptr + at, at < size)
    dgate, dup = swiglu_gradients(dout, gate, up)
    tl.store(dgate_ptr + at, dgate, at < size)
    tl.store(dup_ptr + at, dup, at < size)


def swiglu_forward(gate: Tensor, up: Tensor, out: Tensor) -> None:
    _swiglu_forward[(triton.cdiv(gate.numel(), TILE),)](gate, up, out, gate.numel(), TILE)


def swiglu_backward(dout: Tensor, gate: Tensor, up: Tensor, dgate: Tensor, dup: Tensor) -> None:
    _swiglu_backward[(triton.cdiv(gate.numel(), TILE),)](dout, gate, up, dgate, dup, gate.numel(), TILE)
