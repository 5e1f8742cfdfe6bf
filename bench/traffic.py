"""Bytes and launches of one layer, forward and backward, counted without a GPU: python -m bench.traffic.

A launch moves each of its tensor operands once. A layer is the difference between a step of three layers and one of
two, which includes its part of the optimizer. Counts at two small batches give the line that is read at the preset's.
"""

import functools
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple
from unittest import mock

import torch
import triton
import typer
from torch._inductor import compile_fx, ir, metrics
from torch.utils._python_dispatch import TorchDispatchMode

import rffm
from bench.stand_in import allow_triton, dry_step
from bench.workloads import Workload
from rffm_kernels.equivalence import tensors_in
from rffm_kernels.triton import gemm

MOST_BYTES, MOST_LAUNCHES = 60_000, 18


class Count(NamedTuple):
    moved: float
    launches: int
    kept: float  # for the backward pass


def size(tensor: torch.Tensor) -> int:
    """Its bytes, counting a broadcast dimension once."""
    return (
        tensor.element_size()
        * torch.Size(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step).numel()
    )


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.moved, self.launches, self.kept = 0, 0, {}

    def launch(self, *operands: Any) -> None:
        self.moved += sum(map(size, {id(x): x for x in tensors_in(operands)}.values()))
        self.launches += 1

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if op.namespace == "rffm":  # look inside
            with self:
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs or {})
        result = op(*args, **kwargs or {})
        if not (
            op.is_view
            or any(word in op.__name__ for word in ("empty", "_unsafe_view", "set_", "lift_fresh", "record_func"))
        ):
            self.launch(args, kwargs, result)
        return result

    def keep(self, tensor: torch.Tensor) -> torch.Tensor:
        self.kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor


@contextmanager
def counting() -> Iterator[Counter]:
    counter = Counter()
    with (
        mock.patch.object(triton.JITFunction, "run", lambda _, *args, **options: counter.launch(args)),
        mock.patch.object(gemm, "weight_gradient", counter.launch),  # one cuBLAS call, which a CPU makes in three
        torch.autograd.graph.saved_tensors_hooks(counter.keep, lambda tensor: tensor),
        counter,
    ):
        yield counter


def counted(call: Callable[[], object]) -> Count:
    for _ in range(2):  # the first call makes the optimizer's state
        with counting() as counter:
            call()
    return Count(counter.moved, counter.launches, sum(counter.kept.values()))


def ours(fused: bool) -> Callable[[str, int, int], Count]:
    def count(preset: str, layers: int, batch_size: int) -> Count:
        allow_triton(fused)
        return counted(dry_step(preset, layers, batch_size))

    return count


def baseline_step(preset: str, layers: int, batch_size: int, variant: str) -> Callable[[], float]:
    from bench.baseline import BaselineStep

    config = rffm.load_config(preset, [f"model.layers={layers}"])
    batch = Workload(preset, batch_size, config.data.patches).batch(config.model.patch_size)
    return functools.partial(
        BaselineStep(config, torch.device("cpu"), torch.bfloat16, variant), batch, needs_mask=False
    )


def eager_baseline(*shape: Any) -> Count:
    return counted(baseline_step(*shape, "eager"))


def compiled_baseline(*shape: Any) -> Count:
    """By Inductor's own count of its kernels' operands. It schedules them for a CPU, and the optimizer is left out."""
    compile_fx.inductor_metrics_log.setLevel(logging.INFO)  # or it does not count
    compile_fx.inductor_metrics_log.addFilter(lambda record: False)
    torch.compiler.reset()
    metrics.reset()
    counter = Counter()
    with (
        torch.compiler.config.patch(force_disable_caches=True),
        torch.autograd.graph.saved_tensors_hooks(counter.keep, lambda tensor: tensor),
    ):
        baseline_step(*shape, "compiled")()
    # A fallback such as SDPA is a node, and so is each of its outputs.
    nodes = [node for node, words in metrics.nodes_num_elem if words and not isinstance(node.node, ir.MultiOutput)]
    return Count(metrics.num_bytes_accessed, len(nodes), sum(counter.kept.values()))


PATHS = {
    "fused": ours(True),
    "unfused": ours(False),
    "baseline-eager": eager_baseline,
    "baseline-compiled": compiled_baseline,
}


def per_token_and_layer(count: Callable[[str, int, int], Count], preset: str) -> Count:
    config = rffm.load_config(preset)
    counts = [[torch.tensor(count(preset, layers, size), dtype=torch.float64) for size in (2, 4)] for layers in (2, 3)]
    at_two, at_four = (three - two for two, three in zip(*counts, strict=True))
    moved, _, kept = (at_two + (at_four - at_two) * (config.data.batch_size - 2) / 2).tolist()
    tokens = config.data.batch_size * (3 + config.data.patches)
    return Count(moved / tokens, int(at_four[1]), kept / tokens)


def main(
    paths: Annotated[list[str] | None, typer.Argument(help=", ".join(PATHS))] = None, preset: str = "small"
) -> None:
    """Print the counts, and fail if the fused path of `small` is over its budget."""
    found = {name: per_token_and_layer(PATHS[name], preset) for name in paths or PATHS}
    for name, (moved, launches, kept) in found.items():
        print(f"{name:<18} {moved / 1000:6.1f} KB moved  {launches:4} launches  {kept / 1000:5.1f} KB kept")
    if preset == "small" and "fused" in found:
        sys.exit(found["fused"].moved > MOST_BYTES or found["fused"].launches > MOST_LAUNCHES)


if __name__ == "__main__":
    typer.run(main)
