"""The recurrence of a narrow GRU, where a launch for each gate and step would cost more than the arithmetic."""

from typing import Any

from torch import Tensor
from torch.library import register_autograd

from rffm_kernels.arena import empty
from rffm_kernels.ops.cpu_only import needs_reference, reference_gradients, runs_in_cpp
from rffm_kernels.ops.registration import expect, expect_rows, kernel, public
from rffm_kernels.reference import gru as reference


@public()
def gru(inputs: Tensor, weight: Tensor, bias: Tensor, backend: str = "auto") -> Tensor:
    """Every state (B, T, H) of `nn.GRU` from a zero start, given its `weight_hh` (3H, H) and its `bias_hh`.

    The inputs are (B, T, 3H): they have been through `weight_ih` and `bias_ih`.
    """
    expect_rows("inputs", inputs, dimensions=3)
    width = -(-inputs.shape[2] // 3)
    expect("inputs", inputs, (*inputs.shape[:2], 3 * width), inputs.device)
    expect("weight", weight, (3 * width, width), inputs.device)
    expect("bias", bias, (3 * width,), inputs.device)
    if runs_in_cpp("gru", backend, inputs):
        return _gru_forward(inputs, weight, bias, "cpu")
    return reference.gru(inputs, weight, bias)


@kernel()
def _gru_forward(inputs: Tensor, weight: Tensor, bias: Tensor, variant: str) -> Tensor:
    return empty(inputs, (*inputs.shape[:2], weight.shape[1]))


@kernel()
def _gru_backward(
    dstates: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor, states: Tensor, variant: str
) -> tuple[Tensor, Tensor, Tensor]:
    return empty(inputs), empty(weight), empty(bias)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    *tensors, ctx.variant = inputs
    ctx.save_for_backward(*tensors, output)


def _backward(ctx: Any, dstates: Tensor) -> tuple:
    *arguments, states = ctx.saved_tensors
    if needs_reference(dstates):
        return *reference_gradients(reference.gru, arguments, dstates), None
    return *_gru_backward(dstates, *arguments, states, ctx.variant), None


register_autograd(_gru_forward, _backward, setup_context=_save)
