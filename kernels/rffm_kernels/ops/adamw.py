"""AdamW with finite checks and gradient clipping, over lists of tensors and with no host sync."""

import torch
from torch import Tensor

from rffm_kernels.backends import backend_for
from rffm_kernels.ops.registration import expect, kernel, public
from rffm_kernels.reference import adamw as reference

STATE = ("parameters", "means", "squares", "steps")


@public()
def norms(tensors: list[Tensor], backend: str = "auto") -> Tensor:
    """The 2-norm of each tensor, with no gradient.

    Squares are summed in float64, where no float32 overflows: a norm is finite exactly where its whole tensor is.
    """
    if not tensors:
        raise ValueError("norms needs at least one tensor")
    for tensor in tensors:
        expect("tensor", tensor, tensor.shape, tensors[0].device, tensors[0].dtype)
    with torch.no_grad():
        if (backend := backend_for(backend, tensors[0])) == "reference":
            return reference.norms(tensors)
        return _norms(tensors, backend)


@public(mutates=STATE)
def adamw(
    parameters: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    settings: Tensor,
    max_norm: Tensor,
    proceed: Tensor,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Clip the gradients to a joint norm of `max_norm` and take one step of `torch.optim.AdamW`, in place.

    `means`, `squares` and `steps` are its `exp_avg`, `exp_avg_sq` and `step`. `settings` is float64, with a row for
    each parameter: learning rate, beta 1, beta 2, eps and weight decay. `max_norm` (float64) and `proceed` (bool) are
    scalars. Nothing changes unless `proceed` holds and all gradients are finite; the gradients never do.

    Returns each gradient's norm, and whether the update left each parameter and its state finite.
    """
    gradient_norms = norms(gradients, backend)
    device, dtype = gradients[0].device, gradients[0].dtype
    for gradient, step, *state in zip(gradients, steps, parameters, means, squares, strict=True):
        expect("step", step, (), device, torch.float32)
        for name, tensor in zip(STATE, state, strict=False):
            expect(name, tensor, gradient.shape, device, dtype)
            if not tensor.is_contiguous():
                raise ValueError(f"{name} are updated in place, and must be contiguous")
    expect("settings", settings, (len(parameters), 5), device, torch.float64)
    expect("max_norm", max_norm, (), device, torch.float64)
    expect("proceed", proceed, (), device, torch.bool)

    total = torch.linalg.vector_norm(gradient_norms)
    scale = (max_norm / (total + 1e-6)).clamp_max(1).float()
    arguments = parameters, gradients, means, squares, steps, settings, scale, proceed & total.isfinite()
    with torch.no_grad():
        if (backend := backend_for(backend, parameters[0])) == "reference":
            return gradient_norms, reference.adamw_update(*arguments)
        return gradient_norms, _adamw_update(*arguments, backend)


@kernel()
def _norms(tensors: list[Tensor], backend: str) -> Tensor:
    return tensors[0].new_empty(len(tensors), dtype=torch.float64)


@kernel(mutates=STATE)
def _adamw_update(
    parameters: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    settings: Tensor,
    gradient_scale: Tensor,
    proceed: Tensor,
    backend: str,
) -> Tensor:
    return proceed.new_empty(len(parameters))
