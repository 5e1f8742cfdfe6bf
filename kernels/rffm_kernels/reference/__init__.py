"""Eager PyTorch: the definition of each op, and the fallback. Autograd gives the backward passes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rffm_kernels.torch_internals import assert_async, is_traced, is_transformed


def widen(x: Tensor) -> Tensor:
    """Arithmetic runs in float32, or in float64 for tensors that have it."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = widen(x)
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def add_rms_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    summed = x.clone() if update is None else (x + update).to(x.dtype)
    return rms_norm(summed, weight, eps).to(x.dtype), summed


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the two halves of each head of x (T, H, d) by its token's angles (T, d / 2)."""
    (a, b), cos, sin = x.chunk(2, dim=-1), cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


def qk_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    q_normed, k_normed = rms_norm(q, q_weight, eps), rms_norm(k, k_weight, eps)
    return rope(q_normed, cos, sin).to(q.dtype), rope(k_normed, cos, sin).to(k.dtype)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, max_length: int) -> Tensor:
    """Scatter to (B, L), where each sequence starts at 0, call causal SDPA, and gather."""
    sequences, size = offsets.shape[0] - 1, (offsets.shape[0] - 1) * max_length
    lengths = offsets.diff()
    valid = (offsets[0] == 0) & (offsets[-1] <= q.shape[0]) & ((lengths >= 0) & (lengths <= max_length)).all()
    assert_async(valid, "offsets must rise from 0 to at most the number of tokens, by at most max_length")
    token = torch.arange(q.shape[0], device=q.device)
    sequence = torch.searchsorted(offsets[1:].long(), token, right=True)
    place = (sequence * max_length + token - offsets[sequence]).clamp_max(size)  # all padding goes to one spare row

    def scatter(x: Tensor) -> Tensor:
        padded = x.new_zeros(size + 1, *x.shape[1:]).index_copy(0, place, x)
        return padded[:size].unflatten(0, (sequences, max_length)).transpose(1, 2)

    out = sdpa(scatter(q), scatter(k), scatter(v))
    return F.pad(out.transpose(1, 2).flatten(0, 1), (0, 0, 0, 0, 0, 1)).index_select(0, place).to(q.dtype)


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Grouped-query attention on (B, H, L, d), causal unless a mask is given, with derivatives of any mode and order.

    Torch's fused kernels have only a first derivative in reverse mode, so any other takes its math kernel.
    """
    # On a GPU, torch 2.11 has only FlashAttention and cuDNN for grouped heads. Its math kernel keeps L x L scores.
    if q.is_cuda and (
        mask is not None or q.dtype == torch.float32 or torch.cuda.get_device_properties(q.device).major < 8
    ):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    attend = functools.partial(F.scaled_dot_product_attention, attn_mask=mask, is_causal=mask is None, enable_gqa=True)
    if is_transformed():
        with sdpa_kernel(SDPBackend.MATH):
            return attend(q, k, v)
    out = attend(q, k, v).to(q.dtype)
    eager = not (torch.compiler.is_compiling() or is_traced())
    return _SecondDerivative.apply(attend, out, q, k, v) if eager and out.requires_grad else out


class _SecondDerivative(torch.autograd.Function):
    """Pass attention's output on. Under `create_graph`, its gradient goes to q, k and v through the math kernel."""

    @staticmethod
    def forward(ctx: Any, attend: Callable[..., Tensor], out: Tensor, *qkv: Tensor) -> Tensor:
        ctx.attend = attend
        ctx.save_for_backward(*qkv)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple:
        if not torch.is_grad_enabled():
            return None, dout, None, None, None
        with sdpa_kernel(SDPBackend.MATH):
            return None, None, *torch.func.vjp(ctx.attend, *ctx.saved_tensors)[1](dout)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def project(x: Tensor, weights: list[Tensor]) -> list[Tensor]:
    return [F.linear(x, weight.to(x.dtype)) for weight in weights]


def patch_errors(prediction: Tensor, target: Tensor, mask: Tensor, eps: float) -> Tensor:
    """Each row's sum of squared errors."""
    target = torch.where(mask, widen(target), 0)
    count = mask.sum(-1, keepdim=True).clamp_min(1)
    # The mean is summed in float64: a constant patch must normalize to exactly zero, and eps would magnify a residue.
    mean = (target.sum(-1, keepdim=True, dtype=torch.float64) / count).to(target.dtype)
    centered = torch.where(mask, target - mean, 0)
    normalized = centered * (centered.square().sum(-1, keepdim=True) / count + eps).rsqrt()
    return torch.where(mask, widen(prediction) - normalized, 0).square().sum(-1)


def _in_pieces(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Take some rows at a time, so that the temporaries stay in a CPU's cache, and take little of a GPU's memory."""

    def call(*buffers: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return function(*buffers)
        rows = 128 if buffers[0].is_cpu else 8192
        return torch.cat([function(*piece) for piece in zip(*(buffer.split(rows) for buffer in buffers), strict=True)])

    return call


@_in_pieces
def squared_norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=1, dtype=torch.float64).square()


@_in_pieces
def adamw_update(parameters: Tensor, gradients: Tensor, means: Tensor, squares: Tensor, factors: Tensor) -> Tensor:
    active, scale, rate1, rate2, decay, step_size, correction, eps = factors[..., None].unbind(1)
    gradient = gradients * scale
    mean = means + rate1 * (gradient - means)
    square = squares + rate2 * (gradient.square() - squares)
    parameter = parameters * decay - step_size * mean / (square.sqrt() * correction + eps)
    for old, new in (parameters, parameter), (means, mean), (squares, square):
        old.copy_(torch.where(active != 0, new, old))
    return (active[:, 0] == 0) | (parameters.isfinite() & squares.isfinite()).all(1)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=(0, weight.shape[3] // 2)).permute(0, 2, 3, 1)


def relu_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x.relu().reshape(-1, x.shape[-1]), 0, correction=0)
    return mean, variance


def relu_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    return (x.relu() - mean) * (variance + eps).rsqrt() * weight + bias


def gru(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    states = [inputs.new_zeros(len(inputs), weight.shape[1])]
    for step in inputs.unbind(1):
        given, hidden = step.chunk(3, 1), torch.addmm(bias, states[-1], weight.T).chunk(3, 1)
        reset, update = (given[0] + hidden[0]).sigmoid(), (given[1] + hidden[1]).sigmoid()
        candidate = (given[2] + reset * hidden[2]).tanh()
        states.append(candidate + update * (states[-1] - candidate))
    return torch.stack(states[1:], 1)
