"""Variable-length grouped-query causal attention."""

from typing import Any

import torch
from torch import Tensor

from rffm_kernels.backends import backend_for
from rffm_kernels.ops.registration import expect, expect_rows, fresh, kernel, public
from rffm_kernels.reference import attention as reference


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
    if heads % k.shape[1]:
        raise ValueError(f"{heads} query heads cannot share {k.shape[1]} key heads evenly")
    expect("k", k, (tokens, k.shape[1], width), q.device, q.dtype)
    expect("v", v, k.shape, q.device, q.dtype)
    expect("offsets", offsets, (max(offsets.numel(), 1),), q.device, torch.int32)
    if (backend := backend_for(backend, q, head_width=int(width))) == "reference":
        return reference.causal_attention(q, k, v, offsets, max_length)
    return _attention_forward(q, k, v, offsets, backend)[0]


@kernel()
def _attention_forward(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    return fresh(q), q.new_empty(q.shape[:2], dtype=torch.float32)  # the output, and the log of each softmax's sum


@kernel()
def _attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sums: Tensor, offsets: Tensor, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    return fresh(q), fresh(k), fresh(v)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    q, k, v, offsets, ctx.backend = inputs
    ctx.save_for_backward(q, k, v, *output, offsets)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, dout: Tensor, _: Tensor) -> tuple:
    return *_attention_backward(dout, *ctx.saved_tensors, ctx.backend), None, None


_attention_forward.register_autograd(_backward, setup_context=_save)
