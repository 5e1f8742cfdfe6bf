"""The fused form of each block: one op forward and one backward.

Forward returns the stream and its squares, and then what backward needs. Backward returns the gradients of x, of the
norm's gain, of the stacked weights that follow the norm, and of the rest.
"""

from typing import Any

import torch
from torch import Tensor

from rffm_kernels.ops.registration import fresh, kernel
from rffm_kernels.stream import SQUARES_WIDTH, Stream


def attention_block(
    stream: Stream, weights: list[Tensor], rope: tuple[Tensor, Tensor], offsets: Tensor, eps: float, variant: str
) -> Stream:
    cos, sin = (table.detach() for table in rope)
    y, squares, *_ = _attention_block_forward(*_settled(stream), weights, cos, sin, offsets, eps, variant)
    return Stream(y, squares=squares)


def mlp_block(stream: Stream, weights: list[Tensor], eps: float, variant: str) -> Stream:
    y, squares, *_ = _mlp_block_forward(*_settled(stream), weights, eps, variant)
    return Stream(y, squares=squares)


def _settled(stream: Stream) -> tuple[Tensor, Tensor]:
    """The stream and its squares. Only a block that does not follow a fused one has any work to do here."""
    x = stream.value()
    if stream.update is None and stream.squares is not None:
        return x, stream.squares
    return x, torch.linalg.vector_norm(x.detach(), dim=1, keepdim=True, dtype=torch.float32).square()


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _common_outputs(x: Tensor, stacked: list[Tensor], last: Tensor) -> list[Tensor]:
    """The stream, its squares, the norm's scales, and the weights in x's type: stacked and folded, and the last."""
    tokens, width = x.shape
    folded = x.new_empty(sum(weight.shape[0] for weight in stacked), width)
    return [
        fresh(x),
        _floats(x, tokens, -(-width // SQUARES_WIDTH)),
        _floats(x, tokens),
        folded,
        x.new_empty(last.shape),
    ]


@kernel(file="attention_block")
def _attention_block_forward(
    x: Tensor,
    squares: Tensor,
    weights: list[Tensor],
    cos: Tensor,
    sin: Tensor,
    offsets: Tensor,
    eps: float,
    variant: str,
) -> list[Tensor]:
    _, query, key, value, query_norm, _, output = weights
    q, k = ((x.shape[0], weight.shape[0] // query_norm.shape[0], query_norm.shape[0]) for weight in (query, key))
    heads = [x.new_empty(shape) for shape in (q, k, q, k, k, q)]  # q and k before QK-Norm; q, k, v; attention's output
    return [*_common_outputs(x, [query, key, value], output), *heads, _floats(x, *q[:2])]


@kernel(file="attention_block")
def _attention_block_backward(
    dy: Tensor, x: Tensor, weights: list[Tensor], constants: list[Tensor], kept: list[Tensor], eps: float, variant: str
) -> list[Tensor]:
    norm, query, key, _, query_norm, _, output = weights
    stacked = query.shape[0] + 2 * key.shape[0], x.shape[1]
    return [fresh(x), *(_floats(x, *shape) for shape in (norm.shape, stacked, (2, *query_norm.shape), output.shape))]


@kernel(file="mlp_block")
def _mlp_block_forward(x: Tensor, squares: Tensor, weights: list[Tensor], eps: float, variant: str) -> list[Tensor]:
    _, gate, up, down = weights
    return [*_common_outputs(x, [gate, up], down), x.new_empty(x.shape[0], gate.shape[0])]


@kernel(file="mlp_block")
def _mlp_block_backward(
    dy: Tensor, x: Tensor, weights: list[Tensor], constants: list[Tensor], kept: list[Tensor], eps: float, variant: str
) -> list[Tensor]:
    norm, gate, _, down = weights
    return [fresh(x), *(_floats(x, *shape) for shape in (norm.shape, (2 * gate.shape[0], x.shape[1]), down.shape))]


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    x, _, weights, *constants, eps, variant = inputs
    ctx.options, ctx.counts = (eps, variant), (len(weights), len(constants))
    ctx.save_for_backward(x, *weights, *constants, *output[2:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _saved(ctx: Any) -> tuple:
    (x, *rest), (weights, constants) = ctx.saved_tensors, ctx.counts
    return x, rest[:weights], rest[weights : weights + constants], rest[weights + constants :]


def _attention_gradients(ctx: Any, gradients: list[Tensor]) -> tuple:
    saved = _saved(ctx)
    dx, dnorm, dstacked, dhead_norms, doutput = _attention_block_backward(gradients[0], *saved, *ctx.options)
    dweights = [dnorm, *dstacked.split([weight.shape[0] for weight in saved[1][1:4]]), *dhead_norms.unbind(), doutput]
    return dx, None, dweights, None, None, None, None, None


def _mlp_gradients(ctx: Any, gradients: list[Tensor]) -> tuple:
    dx, dnorm, dstacked, ddown = _mlp_block_backward(gradients[0], *_saved(ctx), *ctx.options)
    return dx, None, [dnorm, *dstacked.chunk(2), ddown], None, None


_attention_block_forward.register_autograd(_attention_gradients, setup_context=_save)
_mlp_block_forward.register_autograd(_mlp_gradients, setup_context=_save)
