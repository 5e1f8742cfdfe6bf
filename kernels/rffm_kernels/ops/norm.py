"""Residual add + RMSNorm."""

from typing import Any

from torch import Tensor
from torch.library import register_autograd

from rffm_kernels.arena import empty
from rffm_kernels.backends import variant_for
from rffm_kernels.ops.registration import expect, expect_rows, kernel, public
from rffm_kernels.reference import norm as reference


@public()
def add_rms_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, eps: float = 1e-6, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Return `rms_norm(x + update) * weight` and `x + update`, both of x's type. x is (..., D) and weight is (D,)."""
    expect_rows("x", x)
    expect("weight", weight, x.shape[-1:], x.device)
    if update is not None:
        expect("update", update, x.shape, x.device)
    variant = variant_for("add_rms_norm", backend, x, width=x.shape[-1])
    if variant == "reference":
        return reference.add_rms_norm(x, update, weight, eps)
    return _add_rms_norm_forward(x, update, weight, eps, variant)


@kernel()
def _add_rms_norm_forward(
    x: Tensor, update: Tensor | None, weight: Tensor, eps: float, variant: str
) -> tuple[Tensor, Tensor]:
    return empty(x), empty(x)


@kernel()
def _add_rms_norm_backward(
    dnormed: Tensor, dsummed: Tensor, summed: Tensor, weight: Tensor, eps: float, variant: str
) -> tuple[Tensor, Tensor]:
    return empty(summed), empty(weight)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    _, update, weight, *ctx.options = inputs
    ctx.has_update = update is not None
    ctx.save_for_backward(output[1], weight)


def _backward(ctx: Any, dnormed: Tensor, dsummed: Tensor) -> tuple:
    dx, dweight = _add_rms_norm_backward(dnormed, dsummed, *ctx.saved_tensors, *ctx.options)
    return dx, dx if ctx.has_update else None, dweight, None, None


register_autograd(_add_rms_norm_forward, _backward, setup_context=_save)
