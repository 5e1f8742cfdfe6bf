"""ReLU and then BatchNorm, with the channels last."""

from typing import Any

from torch import Tensor
from torch.library import register_autograd

from rffm_kernels.arena import empty
from rffm_kernels.ops.cpu_only import needs_reference, reference_gradients, runs_in_cpp
from rffm_kernels.ops.registration import expect, expect_rows, kernel, public
from rffm_kernels.reference import relu_norm as reference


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


@kernel()
def _relu_moments(x: Tensor, variant: str) -> tuple[Tensor, Tensor]:
    return empty(x, x.shape[-1:]), empty(x, x.shape[-1:])


@kernel()
def _relu_norm_forward(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float, of_batch: bool, variant: str
) -> Tensor:
    return empty(x)


@kernel()
def _relu_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, mean: Tensor, variance: Tensor, eps: float, of_batch: bool, variant: str
) -> tuple[Tensor, Tensor, Tensor]:
    return empty(x), empty(weight), empty(weight)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    *tensors, ctx.eps, ctx.of_batch, ctx.variant = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, dy: Tensor) -> tuple:
    x, weight, bias, mean, variance = ctx.saved_tensors

    def plain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        center, spread = reference.relu_moments(x) if ctx.of_batch else (mean, variance)
        return reference.relu_norm(x, weight, bias, center, spread, ctx.eps)

    if needs_reference(dy):
        return *reference_gradients(plain, (x, weight, bias), dy), *[None] * 5
    return *_relu_norm_backward(dy, x, weight, mean, variance, ctx.eps, ctx.of_batch, ctx.variant), *[None] * 5


register_autograd(_relu_norm_forward, _backward, setup_context=_save)
