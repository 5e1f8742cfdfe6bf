"""Holds a back end against the reference in float64."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from rffm_kernels.table import Draw, Op

# The largest error allowed in any element, as a share of that element's size plus the RMS of its row or tensor.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def results(function: Callable[..., Any], arguments: tuple, backend: str) -> dict[str, Tensor]:
    """All that a call does: its outputs, its gradients, and its arguments and incoming gradients afterwards."""
    outputs, given = tensors_in(function(*arguments, backend=backend)), tensors_in(arguments)
    found = {"output": outputs, "argument": given}
    if leaves := [tensor for tensor in given if tensor.requires_grad]:
        draw = Draw(torch.bfloat16, given[0].device)  # values that every type holds exactly
        draw.generator.manual_seed(1)
        found["incoming gradient"] = [draw.constant(*y.shape, 2).to(y.dtype)[..., 0] for y in outputs]  # strided
        found["gradient"] = list(torch.autograd.grad(outputs, leaves, found["incoming gradient"]))
    return {f"{kind} {i}": tensor.detach() for kind, tensors in found.items() for i, tensor in enumerate(tensors)}


def in_float64(op: Op, arguments: tuple) -> tuple:
    """A copy of the arguments for the oracle. RoPE tables and step counts are float32 by contract."""

    def widen(tensor: Tensor) -> Tensor:
        return tensor.detach().to(torch.float64, copy=True).requires_grad_(tensor.requires_grad)

    kept = {"qk_norm_rope": (4, 5), "adamw": (4,)}.get(op.name, ())
    return tuple(
        tree_map_only(Tensor, lambda x: widen(x) if x.is_floating_point() and i not in kept else x.clone(), argument)  # noqa: B023
        for i, argument in enumerate(arguments)
    )


def error(actual: Tensor, expected: Tensor) -> float:
    """The worst error in the measure of TOLERANCES. NaN agrees only with NaN."""
    actual, expected = actual.double(), expected.double()
    if actual.shape != expected.shape or not torch.equal(actual.isnan(), expected.isnan()):
        return math.inf
    differs = (actual != expected) & ~expected.isnan()
    if not differs.any():
        return 0.0
    squares = expected.square()
    rms = torch.fmax(squares.nanmean(-1, keepdim=True), squares.nanmean()).sqrt()
    return ((actual - expected).abs() / (expected.abs() + torch.where(rms > 1e-12, rms, 1)))[differs].max().item()


def disagreements(op: Op, arguments: tuple, backend: str, dtype: torch.dtype) -> dict[str, float]:
    """The results that stray from the float64 reference by more than the type's tolerance, with their errors."""
    expected = results(op.function, in_float64(op, arguments), "reference")
    errors = {name: error(x, expected[name]) for name, x in results(op.function, arguments, backend).items()}
    return {name: value for name, value in errors.items() if not value <= TOLERANCES[dtype]}
