"""What a step does on the device: forward, backward, checks and update. None of it waits for the device, and all of it
compiles as one graph."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rffm.batch import PatchBatch
from rffm.errors import Stage
from rffm.optim.buffers import Buffers
from rffm.runtime import Runtime
from rffm_kernels import adamw, squared_norms


class Check(NamedTuple):
    stage: Stage
    names: list[str]
    finite: Tensor  # a flag for each name


class Pass(NamedTuple):
    """Forward and backward, over one micro-batch or several. The gradients are in the buffers."""

    loss: Tensor
    terms: Tensor
    target_patches: Tensor
    inputs: Check
    forward: Check
    reached: tuple[int, ...]  # the parameters that have a gradient


class Report(NamedTuple):
    values: Tensor  # all that the host needs: loss, target patches, gradient norm, and then each check's flags
    checked: list[tuple[Stage, list[str]]]
    reached: tuple[int, ...]


def forward_backward(
    task: nn.Module, buffers: Buffers, runtime: Runtime, batch: PatchBatch, before: Pass | None
) -> Pass:
    with runtime.autocast():
        output = task(batch)
    trained = [i for i, parameter in enumerate(buffers.parameters) if parameter.requires_grad]
    found = torch.autograd.grad(output.loss, [buffers.parameters[i] for i in trained], allow_unused=True)
    gradients = {i: gradient for i, gradient in zip(trained, found, strict=True) if gradient is not None}
    inputs = _check("input", {"metadata": batch.valid_metadata, "patches": batch.valid_patches})
    forward = _check("forward", output.outputs | {"loss": output.loss})
    this = Pass(output.loss.detach(), output.terms, output.target_patches, inputs, forward, tuple(gradients))

    flat = buffers.gradients if before is None else torch.empty_like(buffers.gradients)
    buffers.layout.gather([gradients.get(i) for i in range(len(buffers.names))], flat)
    if before is None:
        return this
    share = this.terms / (before.terms + this.terms).clamp_min(1)  # means weigh by their terms
    buffers.gradients.lerp_(flat, share.to(flat.dtype))
    return Pass(
        before.loss * (1 - share) + this.loss * share,
        before.terms + this.terms,
        before.target_patches + this.target_patches,
        Check(inputs.stage, inputs.names, inputs.finite & before.inputs.finite),
        Check(forward.stage, forward.names, forward.finite & before.forward.finite),
        tuple(i for i in trained if i in gradients or i in before.reached),
    )


def whole_step(
    task: nn.Module,
    buffers: Buffers,
    runtime: Runtime,
    batch: PatchBatch,
    before: Pass | None,
    settings: Tensor | None,
    max_norm: Tensor,
) -> Report:
    """The last micro-batch, the checks and, given AdamW's settings, the update that the checks gate."""
    weights = check_weights(buffers, runtime)
    total = forward_backward(task, buffers, runtime, batch, before)
    return update(buffers, runtime, total, weights, settings, max_norm)


def check_weights(buffers: Buffers, runtime: Runtime) -> list[Check]:
    flat = check_rows("parameters", buffers, squared_norms(buffers.weights, runtime.config.backend))
    return [flat, _check("parameters", buffers.others)] if buffers.others else [flat]


def update(
    buffers: Buffers, runtime: Runtime, total: Pass, weights: list[Check], settings: Tensor | None, max_norm: Tensor
) -> Report:
    backend, layout = runtime.config.backend, buffers.layout
    checks = [total.inputs, *weights, total.forward]
    if settings is None:
        squares = squared_norms(buffers.gradients, backend)
        checks.append(check_rows("gradients", buffers, squares))
    else:
        if unused := [i for i, x in enumerate(buffers.parameters) if x.requires_grad and i not in total.reached]:
            settings = settings.index_fill(0, torch.tensor(unused, device=layout.device), 0)
        proceed = torch.cat([check.finite for check in checks]).all() & (total.target_patches > 0)
        means, second_moments, steps = buffers.state
        squares, finite = adamw(
            buffers.weights,
            buffers.gradients,
            means,
            second_moments,
            steps,
            layout.owners,
            settings,
            max_norm,
            proceed,
            backend,
        )
        checks += [
            check_rows("gradients", buffers, squares),
            check_rows("update", buffers, torch.where(finite, 0, torch.nan)),
        ]
    figures = torch.stack([x.double() for x in (total.loss, total.target_patches, squares.sum().sqrt())])
    values = torch.cat([figures, *(check.finite.double() for check in checks)])
    return Report(values, [(check.stage, check.names) for check in checks], total.reached)


def check_rows(stage: Stage, buffers: Buffers, values: Tensor) -> Check:
    """From a value for each row of a buffer, which is finite where the row is."""
    return Check(stage, buffers.names, buffers.layout.per_tensor(values).isfinite())


def _check(stage: Stage, tensors: Mapping[str, Tensor]) -> Check:
    """A tensor's extremes are finite where all of it is, and take one pass to find."""
    extremes = [
        torch.stack(x.detach().aminmax()).double() if x.numel() else x.new_zeros(2).double() for x in tensors.values()
    ]
    return Check(stage, list(tensors), torch.stack(extremes).isfinite().all(1))
