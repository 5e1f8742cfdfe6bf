"""The epilogues of attention's backward kernels inside the fused block: back through RoPE and QK-Norm.

They write the gradient of the QKV projection, (T, Hq + 2 Hkv, d), times each token's RMSNorm scale, and each head's dot
product of that gradient with the projection. gemm.py takes the norm's gradient from those two.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rffm_kernels.triton.formulas import norm_rope_gradients, row_sums
from rffm_kernels.triton.gemm import halves
from rffm_kernels.triton.rows import read, read_halves, write_halves


class Fused(NamedTuple):
    raw: Tensor  # q or k before QK-Norm
    gain: Tensor
    cos: Tensor
    sin: Tensor
    scales: Tensor  # (T,)
    dots: Tensor  # q's or k's columns of a (T, Hq + Hkv) tensor; v's are added to k's
    dgains: Tensor  # (programs, 2, d): a program's part of the gradients of q's gain and of k's, one of them zero
    eps: float


@triton.jit
def _places(fused, heads, live, HEADS: tl.constexpr, ALL: tl.constexpr, D: tl.constexpr):
    """Each row's token, that token's scale, and where the row starts in the output."""
    token = (heads // HEADS).to(tl.int64)
    return token, read(fused.scales + token, live), (token * ALL + heads % HEADS) * D


@triton.jit
def _through_norm_rope(out_ptr, fused, heads, live, token, scale, dy, WHICH: tl.constexpr):
    """Store the rows' gradients and the gain's, and return the rows' dot products."""
    D: tl.constexpr = dy.shape[1]
    HALF: tl.constexpr = D // 2
    column = tl.arange(0, HALF)[None, :]
    a, b = read_halves(fused.raw + heads.to(tl.int64) * D + column, live, HALF)
    gain_a, gain_b = read_halves(fused.gain + column, column < HALF, HALF)
    cos, sin = read(fused.cos + token * HALF + column, live), read(fused.sin + token * HALF + column, live)
    da, db = halves(dy)
    da, db, dgain_a, dgain_b = norm_rope_gradients(da, db, a, b, gain_a, gain_b, cos, sin, live, D, fused.eps)
    write_halves(out_ptr + column, da * scale, db * scale, live, HALF)

    program, which = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.arange(0, 2)[:, None]
    dgain_a = tl.where(which == WHICH, tl.sum(dgain_a, axis=0, keep_dims=True), 0.0)
    dgain_b = tl.where(which == WHICH, tl.sum(dgain_b, axis=0, keep_dims=True), 0.0)
    write_halves(fused.dgains + (program * 2 + which) * D + column, dgain_a, dgain_b, which < 2, HALF)
    return row_sums(da * a + db * b)


@triton.jit
def store_query_gradients(dq_ptr, fused, heads, live, dq, HQ: tl.constexpr, HKV: tl.constexpr):
    heads, live = heads[:, None], live[:, None]
    token, scale, place = _places(fused, heads, live, HQ, HQ + 2 * HKV, dq.shape[1])
    dots = _through_norm_rope(dq_ptr + place, fused, heads, live, token, scale, dq, 0)
    tl.store(fused.dots + token * (HQ + HKV) + heads % HQ, dots, live)


@triton.jit
def store_key_value_gradients(dk_ptr, dv_ptr, fused, heads, live, dk, dv, v, HQ: tl.constexpr, HKV: tl.constexpr):
    heads, live = heads[:, None], live[:, None]
    token, scale, place = _places(fused, heads, live, HKV, HQ + 2 * HKV, dk.shape[1])
    tl.store(dv_ptr + place + tl.arange(0, dv.shape[1])[None, :], dv * scale, live)  # first, to free its registers
    dots = row_sums(dv * v.to(tl.float32))
    dots += _through_norm_rope(dk_ptr + place, fused, heads, live, token, scale, dk, 1)
    tl.store(fused.dots + token * (HQ + HKV) + heads % HKV, dots, live)
