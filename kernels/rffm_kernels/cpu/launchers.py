"""Calls to csrc/, one for each kernel. A launcher gets contiguous tensors, and then the outputs to fill."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rffm_kernels.arena import empty
from rffm_kernels.cpu import call
from rffm_kernels.reference.prepare import RUNNING_F, WINDOW_F

MLP_CHUNK = 576  # tokens whose weight gradients are taken at once: whole blocks for two, three or six threads


def _rows_and_width(x: Tensor) -> tuple[int, int]:
    return x.numel() // x.shape[-1], x.shape[-1]


def _precision(x: Tensor) -> int:
    """The Precision of gemm.h for a block whose stream is x."""
    return int(x.dtype == torch.bfloat16)


def add_rms_norm_forward(x: Tensor, update: Tensor | None, weight: Tensor, eps: float, *out: Tensor) -> None:
    call("add_rms_norm_forward", x, update, weight, *out, *_rows_and_width(x), float(eps), writes=out)


def add_rms_norm_backward(
    dnormed: Tensor, dsummed: Tensor, summed: Tensor, weight: Tensor, eps: float, *out: Tensor
) -> None:
    sizes = _rows_and_width(summed)
    call("add_rms_norm_backward", dnormed, dsummed, summed, weight, *out, *sizes, float(eps), writes=out)


def qk_norm_rope_forward(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float, *out: Tensor
) -> None:
    for x, weight, y in zip((q, k), (q_weight, k_weight), out, strict=True):
        call("norm_rope_forward", x, weight, cos, sin, y, *x.shape, float(eps), writes=[y])


def qk_norm_rope_backward(
    dq_out: Tensor,
    dk_out: Tensor,
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    *out: Tensor,
) -> None:
    for dy, x, weight, grads in (dq_out, q, q_weight, out[0::2]), (dk_out, k, k_weight, out[1::2]):
        call("norm_rope_backward", dy, x, weight, cos, sin, *grads, *x.shape, float(eps), writes=grads)


def swiglu_forward(gate: Tensor, up: Tensor, *out: Tensor) -> None:
    call("swiglu_forward", gate, up, *out, gate.numel(), writes=out)


def swiglu_backward(dout: Tensor, gate: Tensor, up: Tensor, *out: Tensor) -> None:
    call("swiglu_backward", dout, gate, up, *out, gate.numel(), writes=out)


def project_forward(x: Tensor, weights: list[Tensor], outs: list[Tensor]) -> None:
    call("project_forward", x, weights, outs, [*map(len, weights)], len(weights), *_rows_and_width(x), writes=outs)


def project_backward(douts: list[Tensor], x: Tensor, weights: list[Tensor], dx: Tensor, dweights: list[Tensor]) -> None:
    sizes = [*map(len, weights)], len(weights), *_rows_and_width(x)
    call("project_backward", douts, x, weights, dx, dweights, *sizes, writes=[dx, *dweights])


def _attention_shape(offsets: Tensor, tokens: int, query_heads: int, kv_heads: int, width: int) -> list[int]:
    """The Shape of attention.h, once the offsets are known to stay inside it."""
    bounds = offsets.numpy().tolist()
    if bounds[0] != 0 or bounds[-1] > tokens or bounds != sorted(bounds):
        raise ValueError(f"offsets must rise from 0 to at most the number of tokens, {tokens}")
    return [len(bounds) - 1, tokens, query_heads, kv_heads, width]


def attention_forward(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, *out: Tensor) -> None:
    call("attention_forward", q, k, v, offsets, *out, _attention_shape(offsets, *q.shape[:2], *k.shape[1:]), writes=out)


def attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, offsets: Tensor, *grads: Tensor
) -> None:
    shape = _attention_shape(offsets, *q.shape[:2], *k.shape[1:])
    call("attention_backward", dout, q, k, v, out, lse, offsets, *grads, shape, writes=grads)


def _block_memory(x: Tensor, weights: list[Tensor], pairs: int, more: int = 0) -> Tensor:
    """Floats for attention_block.cpp to divide up: for each token, `pairs` times its q and k, and then `more`."""
    return empty(x, (x.shape[0] * (pairs * (weights[1].shape[0] + weights[2].shape[0]) + more),), torch.float32)


def _block_sizes(x: Tensor, weights: list[Tensor], offsets: Tensor, eps: float) -> tuple:
    queries, keys, head_width = (weights[i].shape[0] for i in (1, 2, 4))
    shape = _attention_shape(offsets, x.shape[0], queries // head_width, keys // head_width, head_width)
    return shape, x.shape[1], eps, _precision(x)


def attention_block_kept(x: Tensor, weights: list[Tensor]) -> list[Tensor]:
    return [_block_memory(x, weights, 2, more=weights[1].shape[0] // weights[4].shape[0])]


def attention_block_forward(
    x: Tensor, squares: Tensor | None, weights: list[Tensor], constants: list[Tensor], eps: float, out: list[Tensor]
) -> None:
    work, sizes = _block_memory(x, weights, 1), _block_sizes(x, weights, constants[2], eps)
    call("attention_block_forward", x, weights, *constants, *out, work, *sizes, writes=out)


def attention_block_backward(
    dy: Tensor,
    x: Tensor,
    weights: list[Tensor],
    constants: list[Tensor],
    kept: list[Tensor],
    eps: float,
    out: list[Tensor],
) -> None:
    work, sizes = _block_memory(x, weights, 3, more=x.shape[1]), _block_sizes(x, weights, constants[2], eps)
    call("attention_block_backward", dy, x, weights, *constants, *kept, out, work, *sizes, writes=out)


def mlp_block_kept(x: Tensor, weights: list[Tensor]) -> list[Tensor]:
    """The gates and the ups."""
    return [empty(x, (2, x.shape[0], weights[1].shape[0]), torch.float32)]


def mlp_block_forward(x: Tensor, squares: Tensor | None, weights: list[Tensor], eps: float, out: list[Tensor]) -> None:
    call("mlp_block_forward", x, weights, *out, len(x), *weights[3].shape, eps, _precision(x), writes=out)


def mlp_block_backward(
    dy: Tensor, x: Tensor, weights: list[Tensor], kept: list[Tensor], eps: float, out: list[Tensor]
) -> None:
    (tokens, width), inner = x.shape, len(weights[1])
    chunks = max(1, -(-tokens // max(MLP_CHUNK, 96 * torch.get_num_threads())))
    chunk = max(1, -(-tokens // chunks))
    work = empty(x, (chunk, width + 3 * inner), torch.float32)
    sizes = chunk, tokens, width, inner
    call("mlp_block_backward", dy, x, weights, *kept, out, work, *sizes, eps, _precision(x), writes=out)


def patch_errors_forward(prediction: Tensor, target: Tensor, mask: Tensor, eps: float, *out: Tensor) -> None:
    call("patch_errors_forward", prediction, target, mask, *out, *_rows_and_width(mask), float(eps), writes=out)


def patch_errors_backward(
    derrors: Tensor, prediction: Tensor, target: Tensor, mask: Tensor, eps: float, *out: Tensor
) -> None:
    sizes = _rows_and_width(mask)
    call("patch_errors_backward", derrors, prediction, target, mask, *out, *sizes, float(eps), writes=out)


def squared_norms(x: Tensor, out: Tensor) -> None:
    call("squared_norms", x, out.view(torch.int64), *x.shape, writes=[])  # so that its float64 is not converted


def adamw_update(
    parameters: Tensor, gradients: Tensor, means: Tensor, squares: Tensor, factors: Tensor, finite: Tensor
) -> None:
    tensors = parameters, gradients, means, squares, factors, finite
    call("adamw_update", *tensors, *parameters.shape, writes=[parameters, means, squares])


def _convolution_shape(x: Tensor, weight_shape: Sequence[int]) -> list[int]:
    """The Shape of convolve.cpp."""
    (batch, rows, length, _), (outputs, channels, height, taps) = x.shape, weight_shape
    return [batch * rows // height, height, length, channels, taps, outputs]


def convolve_forward(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> None:
    call("convolve", x, weight, bias, y, _convolution_shape(x, weight.shape), 1, writes=[y])


def convolve_input_gradient(dy: Tensor, weight: Tensor, dx: Tensor) -> None:
    """A convolution too, from outputs to channels with the taps reversed, and with a weight for each row of x."""
    banks = weight.permute(2, 1, 0, 3).flip(3).unsqueeze(3).contiguous()
    call("convolve", dy, banks, None, dx, _convolution_shape(dy, banks.shape[1:]), len(banks), writes=[dx])


def convolve_weight_gradient(dy: Tensor, x: Tensor, weight: Tensor, dweight: Tensor) -> None:
    call("convolve_weight_gradient", dy, x, dweight, _convolution_shape(x, weight.shape), writes=[dweight])


def relu_moments(x: Tensor, mean: Tensor, variance: Tensor) -> None:
    call("relu_moments", x, mean, variance, *_rows_and_width(x), writes=[mean, variance])


def relu_norm_forward(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float, of_batch: bool, y: Tensor
) -> None:
    call("relu_norm_forward", x, weight, bias, mean, (variance + eps).rsqrt(), y, *_rows_and_width(x), writes=[y])


def relu_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, mean: Tensor, variance: Tensor, eps: float, of_batch: bool, *outs: Tensor
) -> None:
    inverse_std = (variance + eps).rsqrt()
    call("relu_norm_backward", dy, x, weight, mean, inverse_std, of_batch, *outs, *_rows_and_width(x), writes=outs)


def gru_forward(inputs: Tensor, weight: Tensor, bias: Tensor, states: Tensor) -> None:
    call("gru_forward", inputs, weight, bias, states, *states.shape, writes=[states])


def gru_backward(dstates: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor, states: Tensor, *outs: Tensor) -> None:
    call("gru_backward", dstates, inputs, weight, bias, states, *outs, *states.shape, writes=outs)


def prepare_patches(
    patches: Tensor, lengths: Tensor, remove_carrier: bool, remove_dc: bool, mask: Tensor, out: Tensor
) -> None:
    outputs, settings = (out, mask if mask.numel() else None, None), (remove_carrier, RUNNING_F * remove_dc)
    call("prepare_patches", patches.float(), lengths, *outputs, *patches.shape, *settings, writes=[])


def dc_offset(patches: Tensor, lengths: Tensor, dc: Tensor) -> None:
    call("prepare_patches", patches.float(), lengths, None, None, dc, *patches.shape, False, WINDOW_F, writes=[])


def embed(
    x: Tensor,
    weights: list[Tensor],
    cos: Tensor,
    sin: Tensor,
    sizes: list[int],
    shape: list[int],
    eps: float,
    out: Tensor,
) -> None:
    """`weights`, `sizes` and `shape` are the fields of embed.cpp's structs."""
    call("embed", x, weights[:3], weights[3:], cos, sin, sizes, shape, WINDOW_F, eps, out, writes=[out])
