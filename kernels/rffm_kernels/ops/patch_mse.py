"""Masked patch normalization + mean squared error."""

from typing import Any

import torch
from torch import Tensor
from torch.library import register_autograd

from rffm_kernels.arena import empty
from rffm_kernels.backends import variant_for
from rffm_kernels.ops.registration import expect, expect_rows, kernel, public
from rffm_kernels.reference import patch_mse as reference


@public()
def patch_mse(prediction: Tensor, target: Tensor, mask: Tensor, eps: float = 1e-6, backend: str = "auto") -> Tensor:
    """The mean squared error over the elements where `mask` holds, or zero where it holds nowhere.

    All three are (..., E). Each row of `target` is first brought to zero mean and unit variance over its unmasked
    elements. It gets no gradient.
    """
    expect_rows("prediction", prediction)
    expect("target", target, prediction.shape, prediction.device)
    expect("mask", mask, prediction.shape, prediction.device, torch.bool)
    variant = variant_for("patch_mse", backend, prediction, patch_elements=prediction.shape[-1])
    if variant == "reference":
        errors = reference.patch_errors(prediction, target.detach(), mask, eps)
    else:
        errors = _patch_errors_forward(prediction, target.detach(), mask, eps, variant)
    return errors.sum() / mask.count_nonzero().clamp_min(1)


@kernel()
def _patch_errors_forward(prediction: Tensor, target: Tensor, mask: Tensor, eps: float, variant: str) -> Tensor:
    return prediction.new_empty(prediction.shape[:-1], dtype=torch.float32)


@kernel()
def _patch_errors_backward(
    derrors: Tensor, prediction: Tensor, target: Tensor, mask: Tensor, eps: float, variant: str
) -> Tensor:
    return empty(prediction)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[3:]


def _backward(ctx: Any, derrors: Tensor) -> tuple:
    return _patch_errors_backward(derrors, *ctx.saved_tensors, *ctx.options), None, None, None, None


register_autograd(_patch_errors_forward, _backward, setup_context=_save)
