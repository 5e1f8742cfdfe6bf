"""Compares a back end with the reference in float64, and times it."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rffm_kernels.table import Draw, Op
from rffm_kernels.torch_internals import gpu_sleep, tree_leaves, tree_map_only
from rffm_kernels.variants import Variant

# The error allowed in a whole tensor, relative to its norm. One element may be OUTLIER times further off, relative to
# its own size plus the RMS of its row or tensor.
TOLERANCES = {torch.float32: 5e-6, torch.float16: 1.25e-3, torch.bfloat16: 1e-2}
OUTLIER = 6
HEAD_START_CYCLES = 20_000_000  # about 10 ms


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def results(op: Op, arguments: tuple, backend: str | Variant) -> dict[str, Tensor]:
    """Return all that a call does: outputs, gradients, and its arguments and incoming gradients afterwards."""
    outputs, given = tensors_in(op.observe(op.function(*arguments, backend=backend))), tensors_in(arguments)
    found = {"output": outputs, "argument": given}
    if leaves := [tensor for tensor in given if tensor.requires_grad]:
        outputs = [y for y in outputs if y.requires_grad]
        draw = Draw(torch.bfloat16, given[0].device)  # values that every dtype holds exactly
        draw.generator.manual_seed(1)
        found["incoming gradient"] = [draw.constant(*y.shape, 2).to(y.dtype)[..., 0] for y in outputs]  # strided
        found["gradient"] = list(torch.autograd.grad(outputs, leaves, found["incoming gradient"]))
    return {f"{kind} {i}": tensor.detach() for kind, tensors in found.items() for i, tensor in enumerate(tensors)}


def in_float64(op: Op, arguments: tuple) -> tuple:
    """Return a copy of the arguments, for the oracle."""

    def widened(x: Tensor) -> Tensor:
        dtype = torch.float64 if x.is_floating_point() else x.dtype
        return x.detach().to(dtype, copy=True).requires_grad_(x.requires_grad)

    return tuple(
        tree_map_only(Tensor, torch.clone if i in op.always_float32 else widened, argument)
        for i, argument in enumerate(arguments)
    )


def error(actual: Tensor, expected: Tensor) -> float:
    """Return the error in the measure of TOLERANCES. NaN agrees only with NaN."""
    if actual.shape != expected.shape or not torch.equal(actual.isnan(), expected.isnan()):
        return math.inf
    actual, expected = actual.double(), expected.double()
    difference = torch.where((actual == expected) | expected.isnan(), 0, actual - expected).abs()
    if not difference.any():
        return 0.0
    squares = expected.nan_to_num().square()
    if squares.mean() < 1e-24:  # a result that should be zero is held to the size of the arguments
        squares = torch.ones_like(squares)
    overall = (difference.square().sum() / squares.sum()).sqrt()
    worst = (difference / (squares.sqrt() + squares.mean(-1, keepdim=True).clamp_min(squares.mean()).sqrt())).max()
    return float(torch.maximum(overall, worst / OUTLIER).nan_to_num(math.inf))


def oracle(op: Op, arguments: tuple) -> dict[str, Tensor]:
    return results(op, in_float64(op, arguments), "reference")


def errors(op: Op, arguments: tuple, backend: str | Variant, expected: dict[str, Tensor]) -> dict[str, float]:
    return {name: error(x, expected[name]) for name, x in results(op, arguments, backend).items()}


def disagreements(op: Op, arguments: tuple, backend: str | Variant, dtype: torch.dtype) -> dict[str, float]:
    """Return the results that differ from the oracle by more than the tolerance, with their errors."""
    found = errors(op, arguments, backend, oracle(op, arguments))
    return {name: value for name, value in found.items() if not value <= op.slack * TOLERANCES[dtype]}


def forward_and_backward(function: Callable[..., Any], arguments: tuple) -> Callable[[], list[Tensor]]:
    """Return a call to time. It has run once, and returns its outputs and gradients."""
    leaves = [x for x in tensors_in(arguments) if x.requires_grad]
    incoming = [torch.ones_like(y) for y in tensors_in(function(*arguments)) if y.requires_grad]

    def call() -> list[Tensor]:
        outputs = tensors_in(function(*arguments))
        differentiable = [y for y in outputs if y.requires_grad]
        return [*outputs, *(torch.autograd.grad(differentiable, leaves, incoming) if leaves else ())]

    call()
    return call


def device_seconds(call: Callable[[], object], device: torch.device) -> float:
    """Time one call. A GPU idles first, while the host queues the launches, which then run as in a CUDA graph."""
    if device.type != "cuda":
        started = time.perf_counter()
        call()
        return time.perf_counter() - started
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    gpu_sleep(HEAD_START_CYCLES)
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000
