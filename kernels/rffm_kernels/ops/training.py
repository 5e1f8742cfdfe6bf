"""The ops around the model in a training step: the loss, and AdamW with clipping and finite checks on flat buffers."""

import torch
from torch import Tensor

from rffm_kernels import reference
from rffm_kernels.arena import empty
from rffm_kernels.backends import variant_for
from rffm_kernels.ops.registration import expect, expect_rows, kernel, public, register_backward

STATE = ("parameters", "means", "squares")


@public()
def patch_mse(prediction: Tensor, target: Tensor, mask: Tensor, eps: float = 1e-6, backend: str = "auto") -> Tensor:
    """Return the mean squared error over the elements where `mask` holds, or zero where it holds nowhere.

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


@kernel(lambda backend: backend.patch_errors_forward)
def _patch_errors_forward(prediction: Tensor, target: Tensor, mask: Tensor, eps: float, variant: str) -> Tensor:
    return prediction.new_empty(prediction.shape[:-1], dtype=torch.float32)


@kernel(lambda backend: backend.patch_errors_backward)
def _patch_errors_backward(
    derrors: Tensor, prediction: Tensor, target: Tensor, mask: Tensor, eps: float, variant: str
) -> Tensor:
    return empty(prediction)


register_backward(_patch_errors_forward, _patch_errors_backward)


@public()
def squared_norms(x: Tensor, backend: str = "auto") -> Tensor:
    """Return each row's sum of squares, with no gradient.

    The sums are float64, where no float32 overflows: a sum is finite exactly where its whole row is.
    """
    expect_rows("x", x, dimensions=2)
    if (variant := variant_for("squared_norms", backend, x, row=x.shape[1])) == "reference":
        return reference.squared_norms(x.detach())
    return _squared_norms(x.detach(), variant)


@public(mutates=(*STATE, "steps"))
def adamw(
    parameters: Tensor,
    gradients: Tensor,
    means: Tensor,
    squares: Tensor,
    steps: Tensor,
    owners: Tensor,
    settings: Tensor,
    max_norm: Tensor,
    proceed: Tensor,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Clip the gradients to a joint norm of `max_norm` and take one step of `torch.optim.AdamW`, in place.

    The first four are buffers of one `Layout`, and `owners` gives the tensor that each row belongs to. For each tensor,
    `steps` has a float32 count, and `settings` six float64s: 1 to update it or 0 to leave it, learning rate, beta 1,
    beta 2, eps and weight decay. `max_norm` (float32) and `proceed` (bool) are scalars. Nothing changes unless
    `proceed` holds and all gradients are finite; the gradients never do.

    Returns, for each row, the gradient's squared norm, and whether the update left the row and its state finite.
    """
    device = gradients.device
    for name, buffer in zip(STATE, (parameters, means, squares), strict=True):
        expect(name, buffer, gradients.shape, device, gradients.dtype)
        if not buffer.is_contiguous():
            raise ValueError(f"{name} are updated in place, and must be contiguous")
    expect("steps", steps, (steps.numel(),), device, torch.float32)
    expect("owners", owners, gradients.shape[:1], device, torch.int64)
    expect("settings", settings, (steps.numel(), 6), device, torch.float64)
    expect("max_norm", max_norm, (), device, torch.float32)
    expect("proceed", proceed, (), device, torch.bool)

    gradient_squares = squared_norms(gradients, backend)
    norm = gradient_squares.sum().sqrt()
    # In float64, because 1 - beta cancels most of a float32.
    wanted, learning_rate, beta1, beta2, eps, weight_decay = settings.unbind(1)
    active = (wanted != 0) & proceed & norm.isfinite()
    steps.add_(active)
    scale = (max_norm / (norm + 1e-6)).clamp_max(1).expand_as(eps)
    decay, step_size = 1 - learning_rate * weight_decay, learning_rate / (1 - beta1**steps)
    correction = (1 - beta2**steps).rsqrt()
    factors = torch.stack([active.double(), scale, 1 - beta1, 1 - beta2, decay, step_size, correction, eps], 1)
    factors = factors.to(torch.promote_types(gradients.dtype, torch.float32)).index_select(0, owners)
    with torch.no_grad():
        if (variant := variant_for("adamw", backend, gradients, row=gradients.shape[1])) == "reference":
            return gradient_squares, reference.adamw_update(parameters, gradients, means, squares, factors)
        return gradient_squares, _adamw_update(parameters, gradients, means, squares, factors, variant)


@kernel(lambda backend: backend.squared_norms)
def _squared_norms(x: Tensor, variant: str) -> Tensor:
    return x.new_empty(len(x), dtype=torch.float64)


@kernel(lambda backend: backend.adamw_update, mutates=STATE)
def _adamw_update(
    parameters: Tensor, gradients: Tensor, means: Tensor, squares: Tensor, factors: Tensor, variant: str
) -> Tensor:
    return parameters.new_empty(len(parameters), dtype=torch.bool)
