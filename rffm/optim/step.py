"""One checked optimizer step. The caller owns the loop, the step count, metrics and checkpoints."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from rffm.batch import Batch
from rffm.errors import ConfigError, NonFiniteError, RffmError
from rffm.optim import graph
from rffm.optim.adamw import Buffers, settings_of
from rffm.optim.graph import Controls, Peers, Report
from rffm.runtime import Runtime
from rffm.transfers import Download, upload
from rffm_kernels import BackendError, squared_norms
from rffm_kernels.arena import trim_heap
from rffm_kernels.backends import fingerprint
from rffm_kernels.torch_internals import compile_error, dynamo_config, has_gradient_hooks, mark_stepped

T = TypeVar("T")
TRACING = {
    "trace_autograd_ops": True,
    "skip_nnmodule_hook_guards": False,
    "recompile_limit": 256,  # Dynamo counts the graphs of every Step in the process against one limit
}


class StepResult(NamedTuple):
    loss: float
    target_patches: int
    gradient_norm: float  # before clipping


class PendingStep:
    """A step that is in the device's queue."""

    def __init__(self, report: Report) -> None:
        self.succeeded = report.succeeded.clone()  # on the device. A CUDA graph's next run overwrites its outputs
        self._values, self._checked = Download(report.values), report.checked

    def result(self) -> StepResult:
        """Wait for this step, but for no later one, and return its result or raise its failure."""
        enabled, loss, target_patches, gradient_norm, *flags = self._values.result().tolist()
        if not enabled:
            raise RffmError("the step updated nothing, because an earlier one had failed")
        tensors = [(stage, name) for stage, names in self._checked for name in names]
        for (stage, name), finite in zip(tensors, flags, strict=True):
            if not finite:
                raise NonFiniteError(stage, name)
        if not target_patches:
            raise RffmError("the batch has no valid target: it needs a valid patch that follows a valid patch")
        return StepResult(loss, int(target_patches), gradient_norm)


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
        return self.__dict__ | {"_buffers": None}  # a copy's tensors are not views of them

    def __call__(self, batch: Batch | None) -> StepResult:
        return self.submit(batch).result()

    def submit(self, batch: Batch | None, after: PendingStep | None = None) -> PendingStep:
        """Queue a step without waiting for it. It updates nothing if `after` fails, whose result need not be in yet."""
        buffers = self._prepare()
        if not any(parameter.requires_grad for parameter in buffers.parameters):
            raise RffmError("every parameter is frozen, so there is nothing to train")
        if batch is None and not self.peers:
            raise RffmError("a step needs a batch")
        parts = [part.to(self.runtime.device) for part in self.micro_batches(batch)]
        settings = settings_of(self.optimizer, buffers.parameters)
        try:
            with torch.enable_grad():
                report = self._run(buffers, parts, self._controls(settings, after))
        except BackendError as error:
            raise ConfigError(f"backend: {error}") from error
        # While the device works. The versions tell autograd that the weights have changed under it.
        buffers.set_gradients(set(report.reached))
        torch.autograd.graph.increment_version(buffers.parameters)

        if settings is None and report.succeeded:
            report = self._unfused_update(buffers, report)
        mark_stepped(self.optimizer)
        return PendingStep(report)

    def micro_batches(self, batch: Batch | None) -> Sequence[Batch]:
        return batch.split(self.micro_batch_tokens, self.runtime.config.group_rows) if batch else []

    def _prepare(self) -> Buffers:
        named = dict(self.task.named_parameters())
        if self._buffers is None or not self._buffers.is_current(named):
            if any(parameter.device != self.runtime.device for parameter in named.values()):
                raise RffmError(f"the task has left {self.runtime.device}; build a new step")
            self._buffers = Buffers(named, self.optimizer)
        self._buffers.adopt(self.optimizer)
        return self._buffers

    def _controls(self, settings: Tensor | None, after: PendingStep | None) -> Controls:
        device = self.runtime.device
        return Controls(
            None if settings is None else upload(settings, device),
            torch.full((), self.clip_norm or math.inf, dtype=torch.float32, device=device),
            after.succeeded if after else torch.ones((), dtype=torch.bool, device=device),
        )

    def _run(self, buffers: Buffers, parts: list[Batch], controls: Controls) -> Report:
        if len(parts) == 1 and not self.peers:
            return self._call(graph.full_step, buffers, parts[0], controls)
        passes = (self._call(graph.forward_backward, buffers, part) for part in parts)
        total = graph.accumulate(buffers, passes) if len(parts) > 1 else next(passes, None)
        weights = graph.check_weights(buffers, self.runtime)
        if self.peers:
            total, weights = graph.join_passes(self.peers, buffers, total, weights)
        assert total  # only a rank may have no example
        # Never compiled, so that all ranks round alike. Its launches queue up while the device is still busy.
        return graph.update(buffers, self.runtime, total, weights, controls)

    def _call(self, function: Callable[..., T], buffers: Buffers, batch: Batch, *more: Any) -> T:
        """Call a function of graph.py, compiled if the runtime says so. Under `auto`, it falls back to eager."""
        runtime, arguments = self.runtime, (self.task, buffers, self.runtime, batch, *more)
        if not runtime.compile or any(map(has_gradient_hooks, buffers.parameters)):  # a graph would skip them
            return function(*arguments)
        try:
            # The compiler's caches on disk cannot see a change to an op's backward formula.
            with torch.compiler.config.patch(cache_key_tag=fingerprint()), dynamo_config(**TRACING):  # type: ignore[attr-defined]
                return _graphs(function, runtime.device.type == "cuda")(*arguments)
        except compile_error() as error:  # raised before the graph runs, so nothing has changed
            with torch.no_grad(), runtime.autocast():
                self.task(batch)  # a mistake of the caller's raises its own error here
            problem = f"the step does not compile ({type(error).__name__}: {str(error).strip().splitlines()[0]})"
            if runtime.config.compile != "auto":
                raise ConfigError(f"compile: {problem}") from error
        logging.getLogger("rffm").warning("Running uncompiled, because %s", problem)
        self.runtime = runtime._replace(compile=False)
        return function(*arguments)

    def _unfused_update(self, buffers: Buffers, report: Report) -> Report:
        """Call the optimizer's own `.step()`, and return the report with the check of that update."""
        if self.clip_norm:
            buffers.gradients.mul_((self.clip_norm / (report.values[3] + 1e-6)).clamp_max(1))
        self.optimizer.step()
        buffers.adopt(self.optimizer)
        squares = squared_norms(buffers.weights, self.runtime.config.backend)
        stage, names, finite = graph.check_rows("update", buffers, squares)
        checked = [*report.checked, (stage, names)]
        return Report(torch.cat([report.values, finite]), finite.all(), checked, report.reached)


@functools.cache
def _graphs(function: Callable[..., T], on_gpu: bool) -> Callable[..., T]:
    """Compile one graph, backward included, for each shape and token-count bucket. On a GPU each is a CUDA graph."""
    # Inductor would otherwise pick its reductions by timing, and a resumed run could round differently.
    options: dict[str, Any] = {"triton.cudagraphs": True, "deterministic": True} if on_gpu else {}
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)
