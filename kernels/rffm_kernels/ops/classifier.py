"""The layers of CNN and CLDNN, with the channels last. Their only kernels are C++ in float32."""

import torch.nn.functional as F
from torch import Tensor

from rffm_kernels import reference
from rffm_kernels.arena import empty
from rffm_kernels.ops.registration import expect, expect_rows, kernel, public, register_backward, runs_in_cpp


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


@kernel(lambda backend: backend.convolve_forward)
def _convolve_forward(x: Tensor, weight: Tensor, bias: Tensor | None, variant: str) -> Tensor:
    return empty(x, (x.shape[0], x.shape[1] // weight.shape[2], x.shape[2], weight.shape[0]))


@kernel(lambda backend: backend.convolve_input_gradient)
def _convolve_input_gradient(dy: Tensor, weight: Tensor, variant: str) -> Tensor:
    return empty(dy, (dy.shape[0], dy.shape[1] * weight.shape[2], dy.shape[2], weight.shape[1]))


@kernel(lambda backend: backend.convolve_weight_gradient)
def _convolve_weight_gradient(dy: Tensor, x: Tensor, weight: Tensor, variant: str) -> Tensor:
    return empty(weight)


def _convolve_gradients(dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, variant: str) -> tuple:
    dy = dy.contiguous()
    return (
        _convolve_input_gradient(dy, weight, variant) if x.requires_grad else None,
        _convolve_weight_gradient(dy, x, weight, variant) if weight.requires_grad else None,
        dy.sum((0, 1, 2)) if bias is not None and bias.requires_grad else None,
    )


register_backward(_convolve_forward, _convolve_gradients, reference.convolve)


@public()
def relu_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    eps: float = 1e-5,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalize each channel of `relu(x)`, where x is (..., C), by the given moments or else by the batch's own.

    Returns the result and, as constants, the mean and the population variance that were used.
    """
    expect_rows("x", x)
    for name, vector in (("weight", weight), ("bias", bias), ("mean", mean), ("variance", variance)):
        if vector is not None:
            expect(name, vector, x.shape[-1:], x.device)
    if (mean is None) != (variance is None) or (mean is None and x.numel() == 0):
        raise ValueError("the mean and variance must be given together, and must be given for an empty batch")
    in_cpp, of_batch = runs_in_cpp("relu_norm", backend, x), mean is None
    if mean is None or variance is None:
        mean, variance = _relu_moments(x.detach(), "cpu") if in_cpp else reference.relu_moments(x)
    else:  # copies, since running statistics may move before the backward pass
        mean, variance = mean.detach().clone(), variance.detach().clone()
    if in_cpp:
        return _relu_norm_forward(x, weight, bias, mean, variance, eps, of_batch, "cpu"), mean, variance
    return reference.relu_norm(x, weight, bias, mean, variance, eps), mean.detach(), variance.detach()


@kernel(lambda backend: backend.relu_moments)
def _relu_moments(x: Tensor, variant: str) -> tuple[Tensor, Tensor]:
    return empty(x, x.shape[-1:]), empty(x, x.shape[-1:])


@kernel(lambda backend: backend.relu_norm_forward)
def _relu_norm_forward(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float, of_batch: bool, variant: str
) -> Tensor:
    return empty(x)


@kernel(lambda backend: backend.relu_norm_backward)
def _relu_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, mean: Tensor, variance: Tensor, eps: float, of_batch: bool, variant: str
) -> tuple[Tensor, Tensor, Tensor]:
    return empty(x), empty(weight), empty(weight)


def _relu_norm_reference(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float, of_batch: bool
) -> Tensor:
    mean, variance = reference.relu_moments(x) if of_batch else (mean, variance)
    return reference.relu_norm(x, weight, bias, mean, variance, eps)


register_backward(
    _relu_norm_forward, lambda dy, x, weight, _, *rest: _relu_norm_backward(dy, x, weight, *rest), _relu_norm_reference
)


@public()
def gru(inputs: Tensor, weight: Tensor, bias: Tensor, backend: str = "auto") -> Tensor:
    """Return every state (B, T, H) of `nn.GRU` from a zero start, given its `weight_hh` (3H, H) and its `bias_hh`.

    The inputs are (B, T, 3H): they have been through `weight_ih` and `bias_ih`. In a narrow GRU, a launch for each gate
    and step would cost more than the arithmetic.
    """
    expect_rows("inputs", inputs, dimensions=3)
    width = -(-inputs.shape[2] // 3)
    expect("inputs", inputs, (*inputs.shape[:2], 3 * width), inputs.device)
    expect("weight", weight, (3 * width, width), inputs.device)
    expect("bias", bias, (3 * width,), inputs.device)
    if runs_in_cpp("gru", backend, inputs):
        return _gru_forward(inputs, weight, bias, "cpu")
    return reference.gru(inputs, weight, bias)


@kernel(lambda backend: backend.gru_forward)
def _gru_forward(inputs: Tensor, weight: Tensor, bias: Tensor, variant: str) -> Tensor:
    return empty(inputs, (*inputs.shape[:2], weight.shape[1]))


@kernel(lambda backend: backend.gru_backward)
def _gru_backward(
    dstates: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor, states: Tensor, variant: str
) -> tuple[Tensor, Tensor, Tensor]:
    return empty(inputs), empty(weight), empty(bias)


register_backward(_gru_forward, _gru_backward, reference.gru, keep_output=True)
