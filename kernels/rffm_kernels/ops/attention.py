"""Variable-length grouped-query causal attention."""

from typing import Any

import torch
from torch import Tensor
from torch.library import register_autograd
from torch.nn.attention import SDPBackend, sdpa_kernel

from rffm_kernels.arena import empty
from rffm_kernels.backends import variant_for
from rffm_kernels.ops.registration import expect, expect_rows, kernel, public
from rffm_kernels.reference import attention as reference
from rffm_kernels.torch_internals import assert_async
from rffm_kernels.variants import CUDNN, length_class, token_class

CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@public()
def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, max_length: int, backend: str = "auto"
) -> Tensor:
    """Attend within packed sequences: q is (T, Hq, d), and k and v are (T, Hkv, d), with Hkv dividing Hq.

    Sequence b is tokens `offsets[b]` up to `offsets[b + 1]` (int32, rising from 0), and at most `max_length` long.
    Tokens past the last sequence are never read; their outputs and gradients are zero.
    """
    expect_rows("q", q, dimensions=3)
    expect_rows("k", k, dimensions=3)
    tokens, heads, width = q.shape
    expect("k", k, (tokens, k.shape[1], width), q.device, q.dtype)
    expect("v", v, k.shape, q.device, q.dtype)
    check_attention(heads, k.shape[1], q.device, offsets)
    classes = {"tokens": token_class(tokens), "length": length_class(tokens, offsets.shape[0] - 1, max_length)}
    variant = variant_for(
        "causal_attention", backend, q, query_heads=heads, kv_heads=k.shape[1], head_width=width, **classes
    )
    return attend(q, k, v, offsets, max_length, variant)


def attend(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, max_length: int, variant: str) -> Tensor:
    if variant == CUDNN:
        with sdpa_kernel(CUDNN_FIRST, set_priority=True):
            return reference.causal_attention(q, k, v, offsets, max_length)
    if variant == "reference":
        return reference.causal_attention(q, k, v, offsets, max_length)
    check_lengths(offsets, max_length, variant)
    return _attention_forward(q, k, v, offsets, variant)[0]


def check_attention(query_heads: int, kv_heads: int, device: torch.device, offsets: Tensor) -> None:
    if query_heads % kv_heads:
        raise ValueError(f"the key heads ({kv_heads}) must divide the query heads ({query_heads})")
    expect("offsets", offsets, (max(offsets.numel(), 1),), device, torch.int32)


def check_lengths(offsets: Tensor, max_length: int, variant: str) -> None:
    """Refuse, as the reference does, a sequence longer than `max_length`. On a GPU the check would cost a launch."""
    if variant == "cpu":
        assert_async((offsets.diff() <= max_length).all(), "offsets must rise by at most max_length")


@kernel(lambda backend: backend.attention_forward)
def _attention_forward(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, variant: str) -> tuple[Tensor, Tensor]:
    return empty(q), q.new_empty(q.shape[:2], dtype=torch.float32)  # the output, and each softmax's log-sum-exp


@kernel(lambda backend: backend.attention_backward)
def _attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, offsets: Tensor, variant: str
) -> tuple[Tensor, Tensor, Tensor]:
    return empty(q), empty(k), empty(v)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    q, k, v, offsets, ctx.variant = inputs
    ctx.save_for_backward(q, k, v, *output, offsets)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dout: Tensor, _: None) -> tuple:
    return *_attention_backward(dout, *ctx.saved_tensors, ctx.variant), None, None


register_autograd(_attention_forward, _backward, setup_context=_save)
