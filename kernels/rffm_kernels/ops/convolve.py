"""Convolution along time, with the channels last."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.library import register_autograd

from rffm_kernels.arena import empty
from rffm_kernels.ops.cpu_only import needs_reference, reference_gradients, runs_in_cpp
from rffm_kernels.ops.registration import expect, expect_rows, kernel, public
from rffm_kernels.reference import convolve as reference


@public()
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None, backend: str = "auto") -> Tensor:
    """`conv2d` from (B, R, T, C) to (B, R - H + 1, T, O), with zeros beyond the ends of T.

    The weight is (O, C, H, taps), as `Conv2d` has it. The taps are odd in number, and H is 1 or R.
    """
    expect_rows("x", x, dimensions=4)
    expect_rows("weight", weight, dimensions=4)
    outputs, channels, height, taps = weight.shape
    expect("weight", weight, (max(outputs, 1), x.shape[3], 1 if height == 1 else x.shape[1], taps | 1), x.device)
    if bias is not None:
        expect("bias", bias, (outputs,), x.device)
    if not runs_in_cpp("convolve", backend, x):
        return reference.convolve(x, weight, bias)
    # The kernel has one tap or seven, and its transform for seven pays only over many channels.
    if taps != 1 and (taps != 7 or channels < 4):
        x = F.pad(x, (0, 0, taps // 2, taps // 2)).unfold(2, taps, 1).flatten(3).contiguous()
        weight = weight.transpose(2, 3).reshape(outputs, channels * taps, height, 1)
    return _convolve_forward(x, weight, bias, "cpu")


@kernel()
def _convolve_forward(x: Tensor, weight: Tensor, bias: Tensor | None, variant: str) -> Tensor:
    return empty(x, (x.shape[0], x.shape[1] // weight.shape[2], x.shape[2], weight.shape[0]))


@kernel()
def _convolve_input_gradient(dy: Tensor, weight: Tensor, variant: str) -> Tensor:
    return empty(dy, (dy.shape[0], dy.shape[1] * weight.shape[2], dy.shape[2], weight.shape[1]))


@kernel()
def _convolve_weight_gradient(dy: Tensor, x: Tensor, weight: Tensor, variant: str) -> Tensor:
    return empty(weight)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    *tensors, ctx.variant = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, dy: Tensor) -> tuple:
    x, weight, bias = saved = ctx.saved_tensors
    if needs_reference(dy):
        return *reference_gradients(reference.convolve, saved, dy), None
    dy, wanted = dy.contiguous(), ctx.needs_input_grad
    return (
        _convolve_input_gradient(dy, weight, ctx.variant) if wanted[0] else None,
        _convolve_weight_gradient(dy, x, weight, ctx.variant) if wanted[1] else None,
        dy.sum((0, 1, 2)) if bias is not None and wanted[2] else None,
        None,
    )


register_autograd(_convolve_forward, _backward, setup_context=_save)
