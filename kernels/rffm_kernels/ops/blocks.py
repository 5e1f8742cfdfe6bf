"""The two halves of a Qwen3 layer, and the seam between a model and the back ends.

The unfused form of each composes the small ops, and is its definition. A back end may fuse it instead. With
`spare_memory`, autotuning may also choose a variant that keeps more for the backward pass.
"""

from typing import Any

import torch
from torch import Tensor

from rffm_kernels.backends import variant_for
from rffm_kernels.ops import fused
from rffm_kernels.ops.attention import attend, causal_attention, check_attention, sequences_for
from rffm_kernels.ops.decoder import add_rms_norm, autocast_dtype, check_rope, project, qk_norm_rope, swiglu
from rffm_kernels.ops.registration import expect, expect_rows, public
from rffm_kernels.stream import Stream
from rffm_kernels.variants import CUDNN, UNFUSED, Variant, length_class, token_class

COMPOSED = ("reference", UNFUSED, CUDNN)  # the variants that call the small ops


def attention_block(
    stream: Stream,
    offsets: Tensor,
    max_length: int,
    rope: tuple[Tensor, Tensor],
    norm: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_norm: Tensor,
    key_norm: Tensor,
    output: Tensor,
    eps: float = 1e-6,
    backend: str = "auto",
    spare_memory: bool = False,
    tile_map: Tensor | None = None,
) -> Stream:
    """x + Attention(RMSNorm(x)), with QK-Norm, RoPE and grouped queries. `norm` to `output` are the weights.

    A `tile_map` from `locate_tiles`, for these offsets, saves Triton a launch in each layer.
    """
    tokens, width = _check(stream, norm)
    expect_rows("query_norm", query_norm, dimensions=1)
    head_width, device = query_norm.shape[0], norm.device
    query_heads, kv_heads = (max(1, weight.shape[0] // max(1, head_width)) for weight in (query, key))
    for name, weight, heads in ("query", query, query_heads), ("key", key, kv_heads), ("value", value, kv_heads):
        expect(name, weight, (heads * head_width, width), device)
    expect("output", output, (width, query_heads * head_width), device)
    check_rope(tokens, head_width, device, query_norm, key_norm, *rope)
    check_attention(query_heads, kv_heads, device, offsets)

    sizes = {"width": width, "query_heads": query_heads, "kv_heads": kv_heads, "head_width": head_width}
    length = length_class(tokens, offsets.shape[0] - 1, max_length)
    variant, backend = _resolve("attention_block", backend, stream, spare_memory, **sizes, length=length)
    if variant not in COMPOSED:
        weights, (cos, sin) = (norm, query, key, value, query_norm, key_norm, output), rope
        sequences = sequences_for(variant, offsets, max_length, tokens, query_heads // kv_heads, tile_map)
        return fused.run(fused.AttentionBlock, stream, eps, variant, *weights, cos.detach(), sin.detach(), sequences)

    x, residual = add_rms_norm(stream.residual, stream.update, norm, eps, backend)
    q, k, v = (heads.unflatten(1, (-1, head_width)) for heads in project(x, [query, key, value], backend))
    q, k = qk_norm_rope(q, k, query_norm, key_norm, *rope, eps, backend)
    if variant == CUDNN:
        attended = attend(q, k, v, offsets, max_length, CUDNN)
    else:
        attended = causal_attention(q, k, v, offsets, max_length, backend)
    return Stream(residual, *project(attended.flatten(1), [output], backend))


def mlp_block(
    stream: Stream,
    norm: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    eps: float = 1e-6,
    backend: str = "auto",
    spare_memory: bool = False,
) -> Stream:
    """x + SwiGLU(RMSNorm(x)). From `norm` on, the tensors are weights."""
    _, width = _check(stream, norm)
    expect_rows("down", down, dimensions=2)
    feed_forward = down.shape[1]
    expect("gate", gate, (feed_forward, width), norm.device)
    expect("up", up, (feed_forward, width), norm.device)
    expect("down", down, (width, feed_forward), norm.device)

    variant, backend = _resolve("mlp_block", backend, stream, spare_memory, width=width, feed_forward=feed_forward)
    if variant not in COMPOSED:
        return fused.run(fused.MLPBlock, stream, eps, variant, norm, gate, up, down)

    x, residual = add_rms_norm(stream.residual, stream.update, norm, eps, backend)
    gates, ups = project(x, [gate, up], backend)
    return Stream(residual, *project(swiglu(gates, ups, backend), [down], backend))


# A torch op's schema has no type for a Stream, so as `torch.ops.rffm.NAME` a block takes and returns its value.


@public(name="attention_block")
def _attention_block(
    x: Tensor,
    offsets: Tensor,
    max_length: int,
    rope: list[Tensor],
    norm: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_norm: Tensor,
    key_norm: Tensor,
    output: Tensor,
    eps: float = 1e-6,
    backend: str = "auto",
) -> Tensor:
    weights = norm, query, key, value, query_norm, key_norm, output
    return attention_block(Stream(x), offsets, max_length, (rope[0], rope[1]), *weights, eps, backend).value()


@public(name="mlp_block")
def _mlp_block(
    x: Tensor, norm: Tensor, gate: Tensor, up: Tensor, down: Tensor, eps: float = 1e-6, backend: str = "auto"
) -> Tensor:
    return mlp_block(Stream(x), norm, gate, up, down, eps, backend).value()


def _check(stream: Stream, norm: Tensor) -> tuple[int, int]:
    x, update, squares = stream
    expect_rows("residual", x, dimensions=2)
    expect("norm", norm, x.shape[1:], x.device)
    if update is not None:
        expect("update", update, x.shape, x.device)
    if squares is not None:
        expect_rows("squares", squares, dimensions=2)
        expect("squares", squares, (x.shape[0], squares.shape[1]), x.device)
    return x.shape[0], x.shape[1]


def _resolve(op: str, name: str | Variant, stream: Stream, spare_memory: bool, **sizes: int) -> tuple[str, Any]:
    """Return the block's variant, and the back end for the small ops."""
    x, backend = stream.residual, name if isinstance(name, str) else Variant(name.backend)
    if autocast_dtype(x) != x.dtype:  # a float32 stream around 16-bit GEMMs
        return UNFUSED, backend
    spare = int(spare_memory and torch.is_grad_enabled())
    return variant_for(op, name, x, tokens=token_class(x.shape[0]), spare_memory=spare, **sizes), backend
