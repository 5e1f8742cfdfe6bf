"""The two halves of a Qwen3 layer, and the seam between a model and the back ends.

The unfused form of each composes the small ops, and is its definition. A back end may fuse it instead. With
`spare_memory`, autotuning may also choose a variant that keeps more for the backward pass.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rffm_kernels.arena import empty
from rffm_kernels.backends import variant_for
from rffm_kernels.ops.attention import attend, causal_attention, check_attention, sequences_for
from rffm_kernels.ops.decoder import add_rms_norm, autocast_dtype, check_rope, project, qk_norm_rope, swiglu
from rffm_kernels.ops.registration import expect, expect_rows, kernel, launchers, public
from rffm_kernels.variants import CUDNN, UNFUSED, VARIANTS, Variant, length_class, token_class

COMPOSED = ("reference", UNFUSED, CUDNN)  # the variants that call the small ops


class Stream(NamedTuple):
    """The residual stream, with what makes the next block's norm cheapest. To change it, make a new `Stream(x)`."""

    residual: Tensor  # (T, D)
    update: Tensor | None = None  # (T, D), still to be added: the norm adds it as it reads
    squares: Tensor | None = None  # (T, parts) float32, with no gradient: each row sums to the residual's squared norm

    def value(self) -> Tensor:
        return self.residual if self.update is None else (self.residual + self.update).to(self.residual.dtype)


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
        return _fused(AttentionBlock, stream, eps, variant, *weights, cos.detach(), sin.detach(), sequences)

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
        return _fused(MLPBlock, stream, eps, variant, norm, gate, up, down)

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


# The fused form of a block is one op forward and one backward. Forward returns the stream, and then whatever its back
# end keeps. Backward returns the gradients of x, of the norm's gain, of the stacked weights that follow the norm, and
# of the rest. A Function joins the two, since `register_autograd` takes a millisecond a step to walk their lists.


def _fused(block: type[torch.autograd.Function], stream: Stream, eps: float, variant: str, *tensors: Tensor) -> Stream:
    squares = stream.squares if stream.update is None else None
    y, first_kept = block.apply(eps, variant, stream.value(), squares, *tensors)
    return Stream(y, squares=None if variant == "cpu" else first_kept)


class AttentionBlock(torch.autograd.Function):
    """Its tensors are the seven weights, and then the constants: cos, sin and the sequences."""

    @staticmethod
    def forward(ctx: Any, eps: float, variant: str, x: Tensor, squares: Tensor | None, *tensors: Tensor) -> tuple:
        outputs = _attention_block_forward(x, squares, list(tensors[:7]), list(tensors[7:]), eps, variant)
        return _keep(ctx, (eps, variant), [x, *tensors], outputs)

    @staticmethod
    def backward(ctx: Any, dy: Tensor, _: None) -> tuple:
        x, *saved = ctx.saved_tensors
        gradients = _attention_block_backward(dy, x, saved[:7], saved[7:10], saved[10:], *ctx.options)
        dx, dnorm, dstacked, dhead_norms, doutput = gradients
        dweights = dnorm, *dstacked.split([weight.shape[0] for weight in saved[1:4]]), *dhead_norms.unbind(), doutput
        return None, None, dx, None, *dweights, None, None, None


class MLPBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eps: float, variant: str, x: Tensor, squares: Tensor | None, *weights: Tensor) -> tuple:
        return _keep(ctx, (eps, variant), [x, *weights], _mlp_block_forward(x, squares, list(weights), eps, variant))

    @staticmethod
    def backward(ctx: Any, dy: Tensor, _: None) -> tuple:
        x, *saved = ctx.saved_tensors
        dx, dnorm, dstacked, ddown = _mlp_block_backward(dy, x, saved[:4], saved[4:], *ctx.options)
        return None, None, dx, None, dnorm, *dstacked.chunk(2), ddown


def _keep(ctx: Any, options: tuple, inputs: list[Tensor], outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    ctx.options = options
    ctx.save_for_backward(*inputs, *outputs[1:])
    ctx.mark_non_differentiable(outputs[1])
    if not torch.compiler.is_compiling():  # where an unused gradient costs nothing
        ctx.set_materialize_grads(False)
    return outputs[0], outputs[1]


@kernel(lambda backend: backend.attention_block_forward)
def _attention_block_forward(
    x: Tensor, squares: Tensor | None, weights: list[Tensor], constants: list[Tensor], eps: float, variant: str
) -> list[Tensor]:
    return [empty(x), *launchers(variant).attention_block_kept(x, weights)]


@kernel(lambda backend: backend.attention_block_backward)
def _attention_block_backward(
    dy: Tensor, x: Tensor, weights: list[Tensor], constants: list[Tensor], kept: list[Tensor], eps: float, variant: str
) -> list[Tensor]:
    norm, query, key, _, query_norm, _, output = weights
    shapes = norm.shape, (query.shape[0] + 2 * key.shape[0], x.shape[1]), (2, *query_norm.shape), output.shape
    return [empty(x), *(empty(x, shape, torch.float32) for shape in shapes)]


@kernel(lambda backend: backend.mlp_block_forward)
def _mlp_block_forward(
    x: Tensor, squares: Tensor | None, weights: list[Tensor], eps: float, variant: str
) -> list[Tensor]:
    gate_up = [empty(x, (x.shape[0], 2 * weights[1].shape[0]))] if VARIANTS[variant].saves_gate_up else []
    return [empty(x), *launchers(variant).mlp_block_kept(x, weights), *gate_up]


@kernel(lambda backend: backend.mlp_block_backward)
def _mlp_block_backward(
    dy: Tensor, x: Tensor, weights: list[Tensor], kept: list[Tensor], eps: float, variant: str
) -> list[Tensor]:
    norm, gate, _, down = weights
    shapes = norm.shape, (2 * gate.shape[0], x.shape[1]), down.shape
    return [empty(x), *(empty(x, shape, torch.float32) for shape in shapes)]
