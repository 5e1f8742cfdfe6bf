"""One checked optimizer step. The caller owns the loop, the step count, metrics and checkpoints."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rffm.batch import PatchBatch
from rffm.errors import NonFiniteError, RffmError, Stage
from rffm.optim.adamw import AdamW, FusedUpdate
from rffm.runtime import Runtime
from rffm_kernels import norms


class StepResult(NamedTuple):
    loss: float
    target_patches: int
    gradient_norm: float  # before clipping


class Check(NamedTuple):
    stage: Stage
    names: list[str]
    finite: Tensor  # a flag for each name


class Pass(NamedTuple):
    """Forward and backward, over one micro-batch or several."""

    loss: Tensor
    terms: Tensor
    target_patches: Tensor
    inputs: Check
    forward: Check
    gradients: dict[str, Tensor]


class Step:
    """Call it with a batch. It returns a StepResult, or raises NonFiniteError for the first of five checks to fail.

    With our AdamW, the checks gate the update on the device, and the host waits for it once. Any other optimizer takes
    its own `.step()`, with one wait before and one after.
    """

    def __init__(
        self,
        task: nn.Module,
        optimizer: torch.optim.Optimizer,
        runtime: Runtime,
        clip_norm: float | None = None,
        micro_batch_tokens: int | None = None,
    ) -> None:
        self.task, self.optimizer, self.runtime = task, optimizer, runtime
        self.clip_norm, self.micro_batch_tokens = clip_norm, micro_batch_tokens
        self._run_part = _compiled(self._pass) if runtime.compile else self._pass
        self._run_last = _compiled(self._finish) if runtime.compile else self._finish

    def __call__(self, batch: PatchBatch) -> StepResult:
        parameters = dict(self.task.named_parameters())
        if not any(parameter.requires_grad for parameter in parameters.values()):
            raise RffmError("every parameter is frozen, so there is nothing to train")
        for parameter in parameters.values():
            parameter.grad = None
        *parts, last = (part.to(self.runtime.device) for part in batch.split(self.micro_batch_tokens))
        total = None
        for part in parts:
            total = self._run_part(part, total)
        fused = self.optimizer.fused(parameters, self.clip_norm) if isinstance(self.optimizer, AdamW) else None
        report, checks, gradients = self._run_last(last, total, fused)

        loss, target_patches, gradient_norm, *flags = report.tolist()
        for name, gradient in gradients.items():
            parameters[name].grad = gradient
        _raise_first_failure(checks, flags)
        if not target_patches:
            raise RffmError("the batch has no valid target: it needs a valid patch that follows a valid patch")
        if fused is None:
            self._plain_update(parameters, gradient_norm)
        self.optimizer._opt_called = True  # type: ignore[attr-defined]  # learning-rate schedulers look for this
        return StepResult(loss, int(target_patches), gradient_norm)

    def _pass(self, batch: PatchBatch, before: Pass | None) -> Pass:
        with self.runtime.autocast():
            output = self.task(batch)
        trained = {name: parameter for name, parameter in self.task.named_parameters() if parameter.requires_grad}
        found = torch.autograd.grad(output.loss, list(trained.values()), allow_unused=True)
        this = Pass(
            output.loss.detach(),
            output.terms,
            output.target_patches,
            _check("input", {"metadata": batch.valid_metadata, "patches": batch.valid_patches}),
            _check("forward", output.outputs | {"loss": output.loss}),
            {name: gradient for name, gradient in zip(trained, found, strict=True) if gradient is not None},
        )
        return this if before is None else _join(before, this)

    def _finish(
        self, batch: PatchBatch, before: Pass | None, fused: FusedUpdate | None
    ) -> tuple[Tensor, list[Check], dict[str, Tensor]]:
        """The last micro-batch, the checks and the fused update. All that the host needs comes back as one tensor."""
        parameters, backend = dict(self.task.named_parameters()), self.runtime.backend
        weights = Check("parameters", list(parameters), norms(list(parameters.values()), backend).isfinite())
        total = self._pass(batch, before)
        checks = [total.inputs, weights, total.forward]
        if fused is None:
            gradient_norms = norms(list(total.gradients.values()), backend)
            checks.append(Check("gradients", list(total.gradients), gradient_norms.isfinite()))
        else:
            proceed = torch.cat([check.finite for check in checks]).all() & (total.target_patches > 0)
            names, gradient_norms, updated = fused.apply(parameters, total.gradients, proceed, backend)
            checks += [Check("gradients", names, gradient_norms.isfinite()), Check("update", names, updated)]
        figures = total.loss, total.target_patches, torch.linalg.vector_norm(gradient_norms)
        report = torch.cat([torch.stack([x.double() for x in figures]), *(check.finite.double() for check in checks)])
        return report, checks, total.gradients

    def _plain_update(self, parameters: dict[str, nn.Parameter], gradient_norm: float) -> None:
        if self.clip_norm is not None:
            nn.utils.clip_grads_with_norm_(parameters.values(), self.clip_norm, torch.tensor(gradient_norm))
        self.optimizer.step()
        finite = norms(list(parameters.values()), self.runtime.backend).isfinite()
        _raise_first_failure([Check("update", list(parameters), finite)], finite.tolist())


def _check(stage: Stage, tensors: dict[str, Tensor]) -> Check:
    return Check(stage, list(tensors), torch.stack([x.detach().isfinite().all() for x in tensors.values()]))


def _join(a: Pass, b: Pass) -> Pass:
    """The pass over both batches at once: means weigh by their terms."""
    terms = a.terms + b.terms
    share = b.terms / terms.clamp_min(1)
    gradients = {
        name: a.gradients.get(name, 0) * (1 - share) + b.gradients.get(name, 0) * share
        for name in a.gradients | b.gradients
    }
    inputs, forward = (
        x._replace(finite=x.finite & y.finite) for x, y in [(a.inputs, b.inputs), (a.forward, b.forward)]
    )
    loss = a.loss * (1 - share) + b.loss * share
    return Pass(loss, terms, a.target_patches + b.target_patches, inputs, forward, gradients)


def _raise_first_failure(checks: list[Check], flags: Iterable[float]) -> None:
    checked = ((check.stage, name) for check in checks for name in check.names)
    for (stage, name), finite in zip(checked, flags, strict=True):
        if not finite:
            raise NonFiniteError(stage, name)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """One graph for each shape and capacity, with the backward pass inside it."""
    graph = torch.compile(function, fullgraph=True, dynamic=False)
    # Dynamo counts the graphs of every Step in the process against one limit.
    return torch._dynamo.config.patch(trace_autograd_ops=True, specialize_float=True, recompile_limit=256)(graph)
