"""SwiGLU."""

from typing import Any

from torch import Tensor
from torch.library import register_autograd

from rffm_kernels.arena import empty
from rffm_kernels.backends import variant_for
from rffm_kernels.ops.registration import expect, kernel, public
from rffm_kernels.reference import swiglu as reference


@public()
def swiglu(gate: Tensor, up: Tensor, backend: str = "auto") -> Tensor:
    """Return `silu(gate) * up`, for two tensors of one shape and type."""
    expect("gate", gate, gate.shape, gate.device)
    expect("up", up, gate.shape, gate.device, gate.dtype)
    variant = variant_for("swiglu", backend, gate)
    if variant == "reference":
        return reference.swiglu(gate, up)
    return _swiglu_forward(gate, up, variant)


@kernel()
def _swiglu_forward(gate: Tensor, up: Tensor, variant: str) -> Tensor:
    return empty(gate)


@kernel()
def _swiglu_backward(dout: Tensor, gate: Tensor, up: Tensor, variant: str) -> tuple[Tensor, Tensor]:
    return empty(gate), empty(up)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    gate, up, ctx.variant = inputs
    ctx.save_for_backward(gate, up)


def _backward(ctx: Any, dout: Tensor) -> tuple:
    return *_swiglu_backward(dout, *ctx.saved_tensors, ctx.variant), None


register_autograd(_swiglu_forward, _backward, setup_context=_save)
