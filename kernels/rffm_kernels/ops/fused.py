"""The fused form of each block: one op forward and one backward.

Forward returns the stream, and then whatever its back end keeps. Backward returns the gradients of x, of the norm's
gain, of the stacked weights that follow the norm, and of the rest.
"""

from typing import Any

import torch
from torch import Tensor

from rffm_kernels.arena import empty
from rffm_kernels.ops.registration import kernel, launchers
from rffm_kernels.stream import Stream
from rffm_kernels.variants import VARIANTS


def run(block: type[torch.autograd.Function], stream: Stream, eps: float, variant: str, *tensors: Tensor) -> Stream:
    """A Function joins the two ops. `register_autograd` would take a millisecond of each step to walk their lists."""
    y, first_kept = block.apply(
        eps, variant, stream.value(), stream.squares if stream.update is None else None, *tensors
    )
    return Stream(y, squares=None if variant == "cpu" else first_kept)


class AttentionBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eps: float, variant: str, x: Tensor, squares: Tensor | None, *tensors: Tensor) -> tuple:
        *weights, cos, sin, sequences = tensors
        outputs = _attention_block_forward(x, squares, weights, cos, sin, sequences, eps, variant)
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
    x: Tensor,
    squares: Tensor | None,
    weights: list[Tensor],
    cos: Tensor,
    sin: Tensor,
    sequences: Tensor,
    eps: float,
    variant: str,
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
