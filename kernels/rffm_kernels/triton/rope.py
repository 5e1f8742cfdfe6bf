"""A row is one head of one token, held as its two halves. One launch serves q and k: the first programs take q."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rffm_kernels.triton.formulas import norm_rope, norm_rope_gradients
from rffm_kernels.triton.rows import TILE, Tiling, read, read_halves, tile_at, write_halves


@triton.jit
def _forward_tile(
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
def _backward_tiles(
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
        _forward_tile(q, q_weight, cos, sin, q_out, program, tokens, eps, HQ, HALF, ROWS, COLUMNS)
    else:
        _forward_tile(k, k_weight, cos, sin, k_out, program - q_programs, tokens, eps, HKV, HALF, ROWS, COLUMNS)


@triton.jit(do_not_specialize=["q_programs", "tokens"])
def _rope_backward(
    dq_out, dk_out, q, k, q_weight, k_weight, cos, sin, dq, dk, partial, q_programs, tokens, eps,
    HQ: tl.constexpr, HKV: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    program, k_programs = tl.program_id(0), tl.num_programs(0) - q_programs
    if program < q_programs:
        _backward_tiles(
            dq_out, q, q_weight, cos, sin, dq, partial, program, q_programs, tokens, eps, HQ, HALF, ROWS, COLUMNS
        )
    else:
        program -= q_programs
        _backward_tiles(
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
    dq: Tensor,
    dk: Tensor,
    dq_weight: Tensor,
    dk_weight: Tensor,
) -> None:
    (tokens, query_heads, width), kv_heads = q.shape, k.shape[1]
    tiling = Tiling.of(width // 2, TILE // 2)
    q_programs, k_programs = tiling.summing_programs(tokens * query_heads), tiling.summing_programs(tokens * kv_heads)
    partial = q.new_empty(q_programs + k_programs, width, dtype=torch.float32)
    tensors = dq_out, dk_out, q, k, q_weight, k_weight, cos, sin, dq, dk, partial
    sizes = q_programs, tokens, eps, query_heads, kv_heads, width // 2
    _rope_backward[(len(partial),)](*tensors, *sizes, **tiling.options)
    dq_weight.copy_(partial[:q_programs].sum(0))
    dk_weight.copy_(partial[q_programs:].sum(0))
