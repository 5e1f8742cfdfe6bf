"""QK-Norm + RoPE."""

from typing import Any

import torch
from torch import Tensor
from torch.library import register_autograd

from rffm_kernels.arena import empty
from rffm_kernels.backends import variant_for
from rffm_kernels.ops.registration import computed_once, expect, expect_rows, kernel, public
from rffm_kernels.reference import rope as reference


def rope_tables(positions: Tensor, head_width: int, base: float = 10_000.0) -> tuple[Tensor, Tensor]:
    """Cosines and sines, (T, head_width / 2). They stay float32: bf16 cannot tell position 256 from 257."""
    exponents = torch.arange(0, head_width, 2, device=positions.device, dtype=torch.float32) / head_width
    angles = positions[:, None].float() * (1.0 / base**exponents)
    return computed_once(angles.cos()), computed_once(angles.sin())


@public()
def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """RMSNorm each head of q (T, Hq, d) and k (T, Hkv, d), then turn its two halves by the token's angles.

    The weights are (d,). `cos` and `sin` come from `rope_tables`, and get no gradient.
    """
    expect_rows("q", q, dimensions=3)
    expect_rows("k", k, dimensions=3)
    tokens, _, width = q.shape
    expect("k", k, (tokens, k.shape[1], width), q.device, q.dtype)
    check_rope(tokens, width, q.device, q_weight, k_weight, cos, sin)
    variant = variant_for("qk_norm_rope", backend, q, query_heads=q.shape[1], kv_heads=k.shape[1], head_width=width)
    if variant == "reference":
        return reference.qk_norm_rope(q, k, q_weight, k_weight, cos.detach(), sin.detach(), eps)
    return _qk_norm_rope_forward(q, k, q_weight, k_weight, cos.detach(), sin.detach(), eps, variant)


def check_rope(
    tokens: int, width: int, device: torch.device, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor
) -> None:
    if width % 2 or not width:
        raise ValueError(f"the head width must be even, not {width}")
    expect("q_weight", q_weight, (width,), device)
    expect("k_weight", k_weight, (width,), device)
    expect("cos", cos, (tokens, width // 2), device, torch.float32)
    expect("sin", sin, (tokens, width // 2), device, torch.float32)


@kernel()
def _qk_norm_rope_forward(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float, variant: str
) -> tuple[Tensor, Tensor]:
    return empty(q), empty(k)


@kernel()
def _qk_norm_rope_backward(
    dq_out: Tensor,
    dk_out: Tensor,
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    variant: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return empty(q), empty(k), empty(q_weight), empty(k_weight)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.options = inputs[6:]


def _backward(ctx: Any, dq_out: Tensor, dk_out: Tensor) -> tuple:
    return *_qk_norm_rope_backward(dq_out, dk_out, *ctx.saved_tensors, *ctx.options), None, None, None, None


register_autograd(_qk_norm_rope_forward, _backward, setup_context=_save)
