"""Bias-free linear layers that share one input."""

from typing import Any

import torch
from torch import Tensor
from torch.library import register_autograd

from rffm_kernels.arena import empty
from rffm_kernels.ops.cpu_only import needs_reference, reference_gradients, runs_in_cpp
from rffm_kernels.ops.registration import expect, expect_rows, kernel, public
from rffm_kernels.reference import project as reference


@public()
def project(x: Tensor, weights: list[Tensor], backend: str = "auto") -> list[Tensor]:
    """Return `x @ weight.T` for each (N, D) weight, in x's type or autocast's. x is (..., D)."""
    expect_rows("x", x)
    if not weights:
        raise ValueError("project needs at least one weight")
    for weight in weights:
        expect_rows("weight", weight, dimensions=2)
        expect("weight", weight, (weight.shape[0], x.shape[-1]), x.device)
    x = x.to(autocast_dtype(x))
    # The C++ product is for float32. On a GPU, and in 16 bits, torch's BLAS has matrix units to use.
    if runs_in_cpp("project", backend, x):
        return _project_forward(x, weights, "cpu")
    return reference.project(x, weights)


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The type that a matrix product of x runs in."""
    casts = x.dtype == torch.float32 and x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if casts else x.dtype


@kernel()
def _project_forward(x: Tensor, weights: list[Tensor], variant: str) -> list[Tensor]:
    return [empty(x, (*x.shape[:-1], weight.shape[0])) for weight in weights]


@kernel()
def _project_backward(
    douts: list[Tensor], x: Tensor, weights: list[Tensor], variant: str
) -> tuple[Tensor, list[Tensor]]:
    return empty(x), [empty(weight) for weight in weights]


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    x, weights, ctx.variant = inputs
    ctx.save_for_backward(x, *weights)


def _backward(ctx: Any, douts: list[Tensor]) -> tuple:
    x, *weights = saved = ctx.saved_tensors
    if needs_reference(douts[0]):
        dx, *dweights = reference_gradients(lambda x, *weights: reference.project(x, list(weights)), saved, douts)
        return dx, dweights, None
    return *_project_backward(douts, x, weights, ctx.variant), None


register_autograd(_project_forward, _backward, setup_context=_save)
