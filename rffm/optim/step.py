"""One checked optimizer step. The caller owns the loop, the step count, metrics and checkpoints."""

import functools
import logging
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rffm.batch import PatchBatch
from rffm.errors import ConfigError, NonFiniteError, RffmError, Stage
from rffm.optim.adamw import settings_of
from rffm.optim.buffers import Buffers
from rffm.optim.exchange import Peers, join_passes
from rffm.optim.program import Pass, Report, check_rows, check_weights, forward_backward, update, whole_step
from rffm.runtime import Runtime
from rffm_kernels import BackendError, squared_norms
from rffm_kernels.arena import trim_heap
from rffm_kernels.backends import fingerprint

T = TypeVar("T")
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


class StepResult(NamedTuple):
    loss: float
    target_patches: int
    gradient_norm: float  # before clipping


class Step:
    """Call it with a batch. It returns a StepResult, or raises NonFiniteError for the first of five checks to fail.

    With our AdamW, the checks gate the update on the device, and the host waits for it once. Any other optimizer takes
    its own `.step()`, with one wait before and one after.

    With `peers`, each rank calls it with its own examples, or None, and all get the result for the whole batch.
    """

    def __init__(
        self,
        task: nn.Module,
        optimizer: torch.optim.Optimizer,
        runtime: Runtime,
        micro_batch_tokens: int | None = None,
        peers: Peers | None = None,
    ) -> None:
        self.task, self.optimizer, self.runtime, self.peers = task, optimizer, runtime, peers
        self.clip_norm, self.micro_batch_tokens = runtime.config.optimizer.clip_norm, micro_batch_tokens
        self._buffers: Buffers | None = None
        self._prepare()
        trim_heap()  # where the weights were, before they moved into the buffers

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_buffers": None}  # a copy's tensors are no parts of them

    def __call__(self, batch: PatchBatch | None) -> StepResult:
        buffers = self._prepare()
        if not any(parameter.requires_grad for parameter in buffers.parameters):
            raise RffmError("every parameter is frozen, so there is nothing to train")
        if batch is None and not self.peers:
            raise RffmError("a step needs a batch")
        parts = [part.to(self.runtime.device) for part in batch.split(self.micro_batch_tokens)] if batch else []
        settings = settings_of(self.optimizer, buffers.parameters)
        try:
            with torch.enable_grad():
                report = self._run(buffers, parts, settings)
        except BackendError as error:
            raise ConfigError(f"backend: {error}") from error
        # While the device works. The versions tell autograd that the weights have changed under it.
        buffers.show_gradients(set(report.reached))
        torch.autograd.graph.increment_version(buffers.parameters)

        loss, target_patches, gradient_norm, *flags = report.values.tolist()
        _raise_first_failure(report.checked, flags)
        if not target_patches:
            raise RffmError("the batch has no valid target: it needs a valid patch that follows a valid patch")
        if settings is None:
            self._plain_update(buffers, gradient_norm)
        self.optimizer._opt_called = True  # type: ignore[attr-defined]  # learning-rate schedulers look for this
        return StepResult(loss, int(target_patches), gradient_norm)

    def _prepare(self) -> Buffers:
        named = dict(self.task.named_parameters())
        if self._buffers is None or not self._buffers.serve(named):
            if any(parameter.device != self.runtime.device for parameter in named.values()):
                raise RffmError(f"the task has left {self.runtime.device}; build a new step")
            self._buffers = Buffers(named, self.optimizer)
        self._buffers.adopt(self.optimizer)
        return self._buffers

    def _run(self, buffers: Buffers, parts: list[PatchBatch], settings: Tensor | None) -> Report:
        device = self.runtime.device
        max_norm = torch.full((), self.clip_norm or math.inf, dtype=torch.float32, device=device)
        settings = None if settings is None else settings.to(device, non_blocking=True)

        def passes(parts: list[PatchBatch], wrap: Wrap) -> Pass | None:
            before = None
            for part in parts:
                before = wrap(forward_backward)(self.task, buffers, self.runtime, part, before)
                before = tree_map_only(Tensor, Tensor.clone, before)  # a CUDA graph's next run overwrites its outputs
            return before

        def alone(wrap: Wrap) -> Report:
            before = passes(parts[:-1], wrap)
            return wrap(whole_step)(self.task, buffers, self.runtime, parts[-1], before, settings, max_norm)

        if not self.peers:
            return self._compiling(alone, buffers, parts)
        own = self._compiling(functools.partial(passes, parts), buffers, parts)
        total, weights = join_passes(self.peers, buffers, own, check_weights(buffers, self.runtime))
        # Never compiled, so that all ranks round alike. Its launches queue up while the device is still busy.
        return update(buffers, self.runtime, total, weights, settings, max_norm)

    def _compiling(self, run: Callable[[Wrap], T], buffers: Buffers, parts: list[PatchBatch]) -> T:
        if not self.runtime.compile or any(x._backward_hooks for x in buffers.parameters):  # a graph would skip them
            return run(lambda function: function)
        try:
            return run(functools.partial(_compiled, on_gpu=self.runtime.device.type == "cuda"))
        except torch._dynamo.exc.TorchDynamoException as error:  # raised before the graph runs, so nothing has changed
            with torch.no_grad(), self.runtime.autocast():
                self.task(parts[-1])  # a mistake of the caller's raises its own error here
            problem = f"the step does not compile ({type(error).__name__}: {str(error).strip().splitlines()[0]})"
            if self.runtime.config.compile != "auto":
                raise ConfigError(f"compile: {problem}") from error
        logging.getLogger("rffm").warning("Running uncompiled, because %s", problem)
        self.runtime = self.runtime._replace(compile=False)
        return run(lambda function: function)

    def _plain_update(self, buffers: Buffers, gradient_norm: float) -> None:
        if self.clip_norm:
            buffers.gradients.mul_(min(1.0, self.clip_norm / (gradient_norm + 1e-6)))
        self.optimizer.step()
        buffers.adopt(self.optimizer)
        check = check_rows("update", buffers, squared_norms(buffers.weights, self.runtime.config.backend))
        _raise_first_failure([(check.stage, check.names)], check.finite.tolist())


def _raise_first_failure(checked: list[tuple[Stage, list[str]]], flags: Iterable[float]) -> None:
    for (stage, name), finite in zip(((stage, name) for stage, names in checked for name in names), flags, strict=True):
        if not finite:
            raise NonFiniteError(stage, name)


def _compiled(function: Callable[..., Any], on_gpu: bool) -> Callable[..., Any]:
    """One graph for each shape and capacity, with the backward pass inside it. On a GPU each is a CUDA graph."""

    def call(*arguments: Any) -> Any:
        # The compiler's caches on disk cannot see a change to an op's backward formula.
        tag = torch.compiler.config.patch(cache_key_tag=fingerprint())  # type: ignore[attr-defined]
        with tag, torch._dynamo.config.patch(_TRACING):
            return _graphs(function, on_gpu)(*arguments)

    return call


_TRACING = {
    "trace_autograd_ops": True,
    "skip_nnmodule_hook_guards": False,
    "recompile_limit": 256,  # Dynamo counts the graphs of every Step in the process against one limit
}


@functools.cache
def _graphs(function: Callable[..., Any], on_gpu: bool) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False, mode="reduce-overhead" if on_gpu else None)
