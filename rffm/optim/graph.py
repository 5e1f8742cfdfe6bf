"""What a step does on the device: forward, backward, finite checks and update.

None of it makes the host wait. It compiles as one graph, unless micro-batches or ranks have to be joined before
the update: then forward and backward are the graph.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from rffm.batch import Batch
from rffm.errors import RffmError, Stage
from rffm.optim.adamw import Buffers
from rffm.runtime import Runtime
from rffm_kernels import adamw, squared_norms
from rffm_kernels.torch_internals import tree_map_only

T = TypeVar("T")


class Peers(Protocol):
    size: int

    def gather(self, value: T) -> list[T]:
        """Every rank's value. It does not wait for the device."""

    def add_up(self, tensor: Tensor) -> None:
        """Sum over the ranks, in place."""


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


class Controls(NamedTuple):
    """What may change from step to step without a new graph."""

    settings: Tensor | None  # AdamW's, for each parameter. With None, the update is left to the caller
    max_norm: Tensor
    enabled: Tensor  # false after a failed step that the host has not seen yet: then nothing is updated


class Report(NamedTuple):
    values: Tensor  # all that the host needs: enabled, loss, target patches, gradient norm, then each check's flags
    succeeded: Tensor
    checked: list[tuple[Stage, list[str]]]
    reached: tuple[int, ...]


def forward_backward(task: nn.Module, buffers: Buffers, runtime: Runtime, batch: Batch) -> Pass:
    with runtime.autocast():
        output = task(batch)
    trained = [i for i, parameter in enumerate(buffers.parameters) if parameter.requires_grad]
    found = torch.autograd.grad(output.loss, [buffers.parameters[i] for i in trained], allow_unused=True)
    gradients = {i: gradient for i, gradient in zip(trained, found, strict=True) if gradient is not None}
    inputs = _check("input", batch.inputs)
    forward = _check("forward", output.outputs | {"loss": output.loss})
    buffers.layout.gather([gradients.get(i) for i in range(len(buffers.names))], buffers.gradients)
    return Pass(output.loss.detach(), output.terms, output.target_patches, inputs, forward, tuple(gradients))


def full_step(task: nn.Module, buffers: Buffers, runtime: Runtime, batch: Batch, controls: Controls) -> Report:
    """Forward, backward, the checks and, given AdamW's settings, the update that the checks gate."""
    weights = check_weights(buffers, runtime)
    return update(buffers, runtime, forward_backward(task, buffers, runtime, batch), weights, controls)


def accumulate(buffers: Buffers, passes: Iterator[Pass]) -> Pass:
    """Return the pass over several micro-batches, which `passes` runs one at a time. Means are weighted by terms."""
    total = tree_map_only(Tensor, Tensor.clone, next(passes))  # a CUDA graph's next run overwrites its outputs
    mean = buffers.gradients.clone()
    for this in passes:
        fraction = this.terms / (total.terms + this.terms).clamp_min(1)
        mean.lerp_(buffers.gradients, fraction.to(mean.dtype))
        total = Pass(
            total.loss * (1 - fraction) + this.loss * fraction,
            total.terms + this.terms,
            total.target_patches + this.target_patches,
            this.inputs._replace(finite=this.inputs.finite & total.inputs.finite),
            this.forward._replace(finite=this.forward.finite & total.forward.finite),
            tuple(sorted({*total.reached, *this.reached})),
        )
    buffers.gradients.copy_(mean)
    return total


def join_passes(peers: Peers, buffers: Buffers, own: Pass | None, weights: list[Check]) -> tuple[Pass, list[Check]]:
    """Return the pass over all ranks' examples, and the checks of all their weights. A rank may have no example."""
    # A rank that has failed says so here, before any other waits for it on the device.
    outlines = [x for x in peers.gather(own and (own.inputs.names, own.forward.names, own.reached)) if x]
    if not outlines:
        raise RffmError("no rank has an example")
    inputs, forward, reached = (list(dict.fromkeys(x for part in parts for x in part)) for parts in zip(*outlines))  # noqa: B905
    zero = torch.zeros((), dtype=torch.float64, device=buffers.layout.device)
    loss, terms, target_patches = (x.double() for x in own[:3]) if own else (zero, zero, zero)

    def failures(check: Check | None, names: list[str]) -> Tensor:
        found = dict(zip(check.names, (~check.finite).double(), strict=True)) if check else {}
        return torch.stack([found.get(name, zero) for name in names])

    parts = [
        torch.stack([loss * terms, terms, target_patches]),
        failures(own.inputs if own else None, inputs),
        failures(own.forward if own else None, forward),
        *((~check.finite).double() for check in weights),
    ]
    peers.add_up(tally := torch.cat(parts))
    (losses, all_terms, target_patches), *failed = tally.split([len(part) for part in parts])
    if own:
        buffers.gradients.mul_(terms / all_terms.clamp_min(1))  # a weighted mean
    else:
        buffers.gradients.zero_()
    peers.add_up(buffers.gradients)

    checks = Check("input", inputs, failed[0] == 0), Check("forward", forward, failed[1] == 0)
    total = Pass(losses / all_terms.clamp_min(1), all_terms, target_patches, *checks, tuple(sorted(reached)))
    return total, [check._replace(finite=count == 0) for check, count in zip(weights, failed[2:], strict=True)]


def check_weights(buffers: Buffers, runtime: Runtime) -> list[Check]:
    flat = check_rows("parameters", buffers, squared_norms(buffers.weights, runtime.config.backend))
    return [flat, _check("parameters", buffers.others)] if buffers.others else [flat]


def update(buffers: Buffers, runtime: Runtime, total: Pass, weights: list[Check], controls: Controls) -> Report:
    settings, max_norm, enabled = controls
    backend, layout = runtime.config.backend, buffers.layout
    checks = [total.inputs, *weights, total.forward]

    def passed() -> Tensor:
        return torch.cat([check.finite for check in checks]).all() & (total.target_patches > 0) & enabled

    if settings is None:
        squares = squared_norms(buffers.gradients, backend)
        checks.append(check_rows("gradients", buffers, squares))
    else:
        if unused := [i for i, x in enumerate(buffers.parameters) if x.requires_grad and i not in total.reached]:
            settings = settings.index_fill(0, torch.tensor(unused, device=layout.device), 0)
        means, second_moments, steps = buffers.state
        flat = buffers.weights, buffers.gradients, means, second_moments, steps
        squares, finite = adamw(*flat, layout.owners, settings, max_norm, passed(), backend)
        checks.append(check_rows("gradients", buffers, squares))
        checks.append(check_rows("update", buffers, torch.where(finite, 0, torch.nan)))
    figures = torch.stack([x.double() for x in (enabled, total.loss, total.target_patches, squares.sum().sqrt())])
    values = torch.cat([figures, *(check.finite.double() for check in checks)])
    return Report(values, passed(), [(check.stage, check.names) for check in checks], total.reached)


def check_rows(stage: Stage, buffers: Buffers, values: Tensor) -> Check:
    """Return the check of each tensor, from a value for each row of a buffer that is finite where the row is."""
    return Check(stage, buffers.names, buffers.layout.per_tensor(values).isfinite())


def _check(stage: Stage, tensors: Mapping[str, Tensor]) -> Check:
    """Return the check of each tensor. Its extremes are finite where all of it is, and take one pass to find."""
    extremes = [torch.stack(x.detach().aminmax()) if x.numel() else x.new_zeros(2) for x in tensors.values()]
    return Check(stage, list(tensors), torch.stack([x.double() for x in extremes]).isfinite().all(1))
