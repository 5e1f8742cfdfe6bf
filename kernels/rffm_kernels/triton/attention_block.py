"""The attention block in four launches forward and seven backward. See gemm.py for its norm and residual."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from rffm_kernels.triton import gemm
from rffm_kernels.triton.attention import Launch
from rffm_kernels.triton.formulas import norm_rope
from rffm_kernels.triton.gemm import halves, my_tile, my_tiles, normed_matmul, tile_indices
from rffm_kernels.triton.qkv_gradients import Fused
from rffm_kernels.triton.rows import read, read_halves, write_halves
from rffm_kernels.triton.tiles import tile_for
from rffm_kernels.variants import DEFAULT, Variant


@triton.jit(do_not_specialize=["tokens"])
def _project_qkv(
    x, folded, squares_ptr, q_gain_ptr, k_gain_ptr, cos_ptr, sin_ptr,
    scales_ptr, raw_q_ptr, raw_k_ptr, q_ptr, k_ptr, v_ptr, tokens, eps,
    D: tl.constexpr, HQ: tl.constexpr, HKV: tl.constexpr, HEAD: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    """A tile holds whole heads, all of them queries, keys or values."""
    HEADS: tl.constexpr = COLUMNS // HEAD
    HALF: tl.constexpr = HEAD // 2
    N: tl.constexpr = (HQ + 2 * HKV) * HEAD
    for i in tl.range(my_tiles(tokens, N, ROWS, COLUMNS, PERSISTENT), flatten=PERSISTENT):
        first_row, across = my_tile(i, N, ROWS, COLUMNS)
        projected, scale = normed_matmul(
            x, folded, squares_ptr, first_row, across, tokens, eps,
            N, D, PARTS, ROWS, COLUMNS, DEPTH, 1, PERSISTENT,
        )  # fmt: skip
        raw = projected.to(v_ptr.dtype.element_ty)
        row, column = tile_indices(first_row, 0, ROWS, COLUMNS)
        if not PERSISTENT:
            tl.store(scales_ptr + row, scale, (row < tokens) & (across == 0))

        is_query, is_value = across * HEADS < HQ, across * HEADS >= HQ + HKV
        raw_ptr = raw_q_ptr if is_query else v_ptr if is_value else raw_k_ptr
        stride = HQ * HEAD if is_query else HKV * HEAD
        first = across * COLUMNS - (0 if is_query else (HQ + HKV) * HEAD if is_value else HQ * HEAD)
        stride, first = tl.multiple_of(stride, HEAD), tl.multiple_of(first, HEAD)
        tl.store(raw_ptr + row * stride + first + column, raw, row < tokens)
        if not is_value:
            stacked, half = tl.arange(0, ROWS * HEADS)[:, None], tl.arange(0, HALF)[None, :]
            token = first_row.to(tl.int64) + stacked // HEADS
            a, b = halves(tl.reshape(raw, (ROWS * HEADS, HEAD)))
            gain_a, gain_b = read_halves((q_gain_ptr if is_query else k_gain_ptr) + half, half < HALF, HALF)
            angle, live = token * HALF + half, token < tokens
            cos, sin = read(cos_ptr + angle, live), read(sin_ptr + angle, live)
            a, b = norm_rope(a.to(tl.float32), b.to(tl.float32), gain_a, gain_b, cos, sin, HEAD, eps)
            at = token * stride + first + stacked % HEADS * HEAD + half
            write_halves((q_ptr if is_query else k_ptr) + at, a, b, live, HALF)
        if PERSISTENT:  # last, because Triton fails to flatten a loop whose body ends in a run-time branch
            tl.store(scales_ptr + row, scale, (row < tokens) & (across == 0))


def attention_block_kept(x: Tensor, weights: list[Tensor]) -> list[Tensor]:
    _, query, key, value, query_norm, _, output = weights
    q, k = ((x.shape[0], weight.shape[0] // query_norm.shape[0], query_norm.shape[0]) for weight in (query, key))
    heads = [x.new_empty(shape) for shape in (q, k, q, k, k, q)]  # q and k before QK-Norm; q, k, v; attention's output
    return [*gemm.allocate_common(x, [query, key, value], output), *heads, x.new_empty(q[:2], dtype=torch.float32)]


def attention_block_forward(
    x: Tensor,
    squares: Tensor | None,
    weights: list[Tensor],
    constants: list[Tensor],
    eps: float,
    out: list[Tensor],
    variant: Variant = DEFAULT,
) -> None:
    norm, query, key, value, query_norm, key_norm, output = weights
    cos, sin, tile_map = constants
    y, y_squares, scales, folded, cast_output, raw_q, raw_k, q, k, v, attended, lse = out
    (_, query_heads, head_width), kv_heads = q.shape, k.shape[1]
    squares = gemm.squares_of(x, squares)
    gemm.fold((query, key, value), norm, output, folded, cast_output)
    tile = tile_for("project_qkv", variant, x.dtype)
    tile = tile._replace(columns=head_width * math.gcd(kv_heads, max(1, tile.columns // head_width)))
    tensors = *gemm.operands(tile, x, folded[None]), squares, query_norm, key_norm, cos, sin, scales, raw_q, raw_k
    sizes = len(x), eps, len(norm), query_heads, kv_heads, head_width, squares.shape[1]
    _project_qkv[(gemm.programs(tile, x, len(folded)),)](*tensors, q, k, v, *sizes, **tile.options)
    Launch("forward", q, k, tile_map, variant)(q, k, v, attended, lse)
    gemm.project_residual(attended.flatten(1), cast_output, x, y, y_squares, variant)


def attention_block_backward(
    dy: Tensor,
    x: Tensor,
    weights: list[Tensor],
    constants: list[Tensor],
    kept: list[Tensor],
    eps: float,
    out: list[Tensor],
    variant: Variant = DEFAULT,
) -> None:
    norm, query, key, value, query_norm, key_norm, _ = weights
    cos, sin, tile_map = constants
    _, scales, folded, cast_output, raw_q, raw_k, q, k, v, attended, lse = kept
    dx, dnorm, dstacked, dhead_norms, doutput = out
    heads = [q.shape[1], k.shape[1], k.shape[1]]
    dattended = dy @ cast_output
    gemm.weight_gradient(dy, attended.flatten(1), doutput)

    queries, keys = (Launch(name, q, k, tile_map, variant) for name in ("backward_q", "backward_kv"))
    dprojected, deltas = x.new_empty(len(x), sum(heads), q.shape[2]), torch.empty_like(lse)
    dots = lse.new_empty(len(x), sum(heads[:2]))
    dgains = lse.new_empty(queries.programs + keys.programs, *dhead_norms.shape)
    dq, dk, dv = dprojected.split(heads, dim=1)
    for_q = Fused(raw_q, query_norm, cos, sin, scales, dots[:, : heads[0]], dgains[: queries.programs], eps)
    for_k = Fused(raw_k, key_norm, cos, sin, scales, dots[:, heads[0] :], dgains[queries.programs :], eps)
    queries(dattended, q, k, v, attended, lse, deltas, dq, for_q)
    keys(dattended, q, k, v, lse, deltas, dk, dv, for_k)
    torch.sum(dgains, 0, out=dhead_norms)
    stacked, gradients = (query, key, value), (dx, dnorm, dstacked)
    gemm.project_norm_backward(dprojected.flatten(1), dots, dy, x, scales, stacked, norm, folded, gradients, variant)
