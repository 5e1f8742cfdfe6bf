"""Variable-length grouped-query causal attention."""

from typing import Any

import torch
from torch import Tensor
from torch.library import register_autograd
from torch.nn.attention import SDPBackend, sdpa_kernel

from rffm_kernels import reference
from rffm_kernels.arena import empty
from rffm_kernels.backends import backend_for, variant_for
from rffm_kernels.ops.registration import expect, expect_rows, kernel, public
from rffm_kernels.torch_internals import assert_async
from rffm_kernels.variants import ATTENTION_TILE_SIZES, CUDNN, length_class, token_class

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
    sequences = sequences_for(variant, offsets, max_length, q.shape[0], q.shape[1] // k.shape[1])
    return _attention_forward(q, k, v, sequences, variant)[0]


def locate_tiles(offsets: Tensor, tokens: int, group: int, backend: str = "auto") -> Tensor | None:
    """Return the `tile_map` of `attention_block`, which gives each tile of Triton's attention its sequence.

    All layers can share one. `group` is the query heads for each key head. The other back ends need none, and get None.
    """
    check_attention(1, 1, offsets.device, offsets)
    by_triton = backend_for(backend, offsets.device) == "triton"
    return _locate_tiles(offsets, tokens, group, "triton") if by_triton else None


def sequences_for(
    variant: str, offsets: Tensor, max_length: int, tokens: int, group: int, tile_map: Tensor | None = None
) -> Tensor:
    """Return the sequences as this variant's kernels take them: offsets for the C++, and a tile map for Triton."""
    if variant == "cpu":  # on a GPU, the check would cost launches
        assert_async((offsets.diff() <= max_length).all(), "offsets must rise by at most max_length")
        return offsets
    if tile_map is None or tile_map.shape != _tile_map_shape(offsets, tokens, group):  # a layer with other heads
        return _locate_tiles(offsets, tokens, group, "triton")
    expect("tile_map", tile_map, tile_map.shape, offsets.device, torch.int32)
    return tile_map


def check_attention(query_heads: int, kv_heads: int, device: torch.device, offsets: Tensor) -> None:
    if query_heads % kv_heads:
        raise ValueError(f"the key heads ({kv_heads}) must divide the query heads ({query_heads})")
    expect("offsets", offsets, (max(offsets.numel(), 1),), device, torch.int32)


def _tile_map_shape(offsets: Tensor, tokens: int, group: int) -> tuple[int, ...]:
    return 2, len(ATTENTION_TILE_SIZES), tokens * group // ATTENTION_TILE_SIZES[0] + offsets.shape[0], 4


@kernel(lambda backend: backend.locate_tiles)
def _locate_tiles(offsets: Tensor, tokens: int, group: int, variant: str) -> Tensor:
    return offsets.new_empty(_tile_map_shape(offsets, tokens, group))


@kernel(lambda backend: backend.attention_forward)
def _attention_forward(q: Tensor, k: Tensor, v: Tensor, sequences: Tensor, variant: str) -> tuple[Tensor, Tensor]:
    return empty(q), q.new_empty(q.shape[:2], dtype=torch.float32)  # the output, and each softmax's log-sum-exp


@kernel(lambda backend: backend.attention_backward)
def _attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, sequences: Tensor, variant: str
) -> tuple[Tensor, Tensor, Tensor]:
    return empty(q), empty(k), empty(v)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    q, k, v, sequences, ctx.variant = inputs
    ctx.save_for_backward(q, k, v, *output, sequences)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dout: Tensor, _: None) -> tuple:
    return *_attention_backward(dout, *ctx.saved_tensors, ctx.variant), None, None


register_autograd(_attention_forward, _backward, setup_context=_save)
