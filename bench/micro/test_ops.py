"""Microbenchmarks of every op in the table, by back end, dtype and direction: pytest bench/micro.

`--benchmark-save=NAME` stores a run, `--benchmark-compare` shows the last stored one beside this one, and `-k` selects.
"""

import itertools

import pytest
import torch

import rffm
from bench.ops import workload
from rffm_kernels.equivalence import TOLERANCES, tensors_in
from rffm_kernels.table import OPS, Draw, Op
from rffm_kernels.torch_internals import version_of

GPU = torch.cuda.is_available()
RUNNERS = [("cpu", "cpu"), ("reference", "cpu"), *[("triton", "cuda"), ("reference", "cuda")] * GPU]


def cases() -> list:
    """Return every op, back end, dtype and direction that has a kernel, and the reference beside each."""
    found = []
    for op, (backend, device), dtype in itertools.product(OPS.values(), RUNNERS, TOLERANCES):
        if not op.cpp_only or (device, dtype) == ("cpu", torch.float32):
            differentiable = any(
                x.requires_grad for x in tensors_in(op.arguments(Draw(dtype, "cpu"), *op.cases["one"]))
            )
            for direction in ["forward", "backward"][: 1 + differentiable]:
                group = f"{op.name}-{direction}-{str(dtype).removeprefix('torch.')}-{device}"
                marks = pytest.mark.benchmark(group=group)
                found.append(pytest.param(op, direction, dtype, device, backend, id=f"{group}-{backend}", marks=marks))
    return found


@pytest.mark.parametrize(("op", "direction", "dtype", "device", "backend"), cases())
def test_op(op: Op, direction, dtype, device, backend, benchmark, request, record_property) -> None:
    config = rffm.load_config("small", request.config.getoption("set")).model_copy(update={"device": device})
    arguments = op.arguments(Draw(dtype, device), *workload(op, config))
    inputs = tensors_in(arguments)
    versions = [version_of(x) for x in inputs]
    outputs = tensors_in(op.function(*arguments, backend=backend))  # on a GPU, this call autotunes
    leaves, results = ([x for x in tensors if x.requires_grad] for tensors in (inputs, outputs))
    incoming = [torch.ones_like(y) for y in results]

    def call() -> None:
        if direction == "forward":
            op.function(*arguments, backend=backend)
        else:
            torch.autograd.grad(results, leaves, incoming, retain_graph=True)
        if device == "cuda":
            torch.cuda.synchronize()

    call()
    benchmark(call)
    if op.flops:
        unit, work = "GFLOP/s", op.flops(*arguments) * (1 if direction == "forward" else 2)
    else:  # each operand is read once, and each result written once
        changed = [x for x, before in zip(inputs, versions, strict=True) if version_of(x) != before]
        written = [*outputs, *changed] if direction == "forward" else leaves
        unit, work = "GB/s", sum(x.nbytes for x in (*inputs, *written, *incoming * (direction == "backward")))
    if benchmark.stats:  # none under --benchmark-disable
        benchmark.extra_info[unit] = rate = work / benchmark.stats["median"] / 1e9
        record_property(unit, rate)
