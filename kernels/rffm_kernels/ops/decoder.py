"""The small ops of a decoder layer: residual add + RMSNorm, QK-Norm + RoPE, SwiGLU and bias-free linear layers."""

from typing import Any

import torch
from torch import Tensor
from torch.library import register_autograd

from rffm_kernels import reference
from rffm_kernels.arena import empty
from rffm_kernels.backends import variant_for
from rffm_kernels.ops.registration import (
    computed_once,
    expect,
    expect_rows,
    kernel,
    needs_reference,
    public,
    reference_gradients,
    register_backward,
    runs_in_cpp,
)


@public()
def add_rms_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, eps: float = 1e-6, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Return `rms_norm(x + update) * weight` and `x + update`, both in x's dtype. x is (..., D) and weight is (D,)."""
    expect_rows("x", x)
    expect("weight", weight, x.shape[-1:], x.device)
    if update is not None:
        expect("update", update, x.shape, x.device)
    variant = variant_for("add_rms_norm", backend, x, width=x.shape[-1])
    if variant == "reference":
        return reference.add_rms_norm(x, update, weight, eps)
    return _add_rms_norm_forward(x, update, weight, eps, variant)


@kernel(lambda backend: backend.add_rms_norm_forward)
def _add_rms_norm_forward(
    x: Tensor, update: Tensor | None, weight: Tensor, eps: float, variant: str
) -> tuple[Tensor, Tensor]:
    return empty(x), empty(x)


@kernel(lambda backend: backend.add_rms_norm_backward)
def _add_rms_norm_backward(
    dnormed: Tensor, dsummed: Tensor, summed: Tensor, weight: Tensor, eps: float, variant: str
) -> tuple[Tensor, Tensor]:
    return empty(summed), empty(weight)


def _save_sum(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    _, update, weight, *ctx.options = inputs
    ctx.has_update = update is not None
    ctx.save_for_backward(output[1], weight)


def _add_rms_norm_gradients(ctx: Any, dnormed: Tensor, dsummed: Tensor) -> tuple:
    dx, dweight = _add_rms_norm_backward(dnormed, dsummed, *ctx.saved_tensors, *ctx.options)
    return dx, dx if ctx.has_update else None, dweight, None, None


register_autograd(_add_rms_norm_forward, _add_rms_norm_gradients, setup_context=_save_sum)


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
    """RMSNorm each head of q (T, Hq, d) and k (T, Hkv, d), then rotate its two halves by the token's angles.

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


@kernel(lambda backend: backend.qk_norm_rope_forward)
def _qk_norm_rope_forward(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float, variant: str
) -> tuple[Tensor, Tensor]:
    return empty(q), empty(k)


@kernel(lambda backend: backend.qk_norm_rope_backward)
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


register_backward(_qk_norm_rope_forward, _qk_norm_rope_backward)


@public()
def swiglu(gate: Tensor, up: Tensor, backend: str = "auto") -> Tensor:
    """Return `silu(gate) * up`, for two tensors of one shape and dtype."""
    expect("gate", gate, gate.shape, gate.device)
    expect("up", up, gate.shape, gate.device, gate.dtype)
    variant = variant_for("swiglu", backend, gate)
    if variant == "reference":
        return reference.swiglu(gate, up)
    return _swiglu_forward(gate, up, variant)


@kernel(lambda backend: backend.swiglu_forward)
def _swiglu_forward(gate: Tensor, up: Tensor, variant: str) -> Tensor:
    return empty(gate)


@kernel(lambda backend: backend.swiglu_backward)
def _swiglu_backward(dout: Tensor, gate: Tensor, up: Tensor, variant: str) -> tuple[Tensor, Tensor]:
    return empty(gate), empty(up)


register_backward(_swiglu_forward, _swiglu_backward)


@public()
def project(x: Tensor, weights: list[Tensor], backend: str = "auto") -> list[Tensor]:
    """Return `x @ weight.T` for each (N, D) weight, in x's dtype or autocast's. x is (..., D)."""
    expect_rows("x", x)
    if not weights:
        raise ValueError("project needs at least one weight")
    for weight in weights:
        expect_rows("weight", weight, dimensions=2)
        expect("weight", weight, (weight.shape[0], x.shape[-1]), x.device)
    x = x.to(autocast_dtype(x))
    # The C++ GEMM is for float32. On a GPU, and in 16 bits, torch's BLAS has matrix units to use.
    if runs_in_cpp("project", backend, x):
        return _project_forward(x, weights, "cpu")
    return reference.project(x, weights)


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a matmul of x runs in."""
    casts = x.dtype == torch.float32 and x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if casts else x.dtype


@kernel(lambda backend: backend.project_forward)
def _project_forward(x: Tensor, weights: list[Tensor], variant: str) -> list[Tensor]:
    return [empty(x, (*x.shape[:-1], weight.shape[0])) for weight in weights]


@kernel(lambda backend: backend.project_backward)
def _project_backward(
    douts: list[Tensor], x: Tensor, weights: list[Tensor], variant: str
) -> tuple[Tensor, list[Tensor]]:
    return empty(x), [empty(weight) for weight in weights]


def _save_operands(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    x, weights, ctx.variant = inputs
    ctx.save_for_backward(x, *weights)


def _project_gradients(ctx: Any, douts: list[Tensor]) -> tuple:
    x, *weights = saved = ctx.saved_tensors
    if needs_reference(douts[0]):
        dx, *dweights = reference_gradients(lambda x, *weights: reference.project(x, list(weights)), saved, douts)
        return dx, dweights, None
    return *_project_backward(douts, x, weights, ctx.variant), None


register_autograd(_project_forward, _project_gradients, setup_context=_save_operands)
