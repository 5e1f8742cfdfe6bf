"""Every op of the table, forward and backward, beside its eager and compiled reference: pytest bench."""

import functools

import pytest
import torch

from rffm_kernels.equivalence import tensors_in
from rffm_kernels.table import OPS, Draw

GPU = torch.cuda.is_available()
DEVICE, DTYPE, BACKEND = ("cuda", torch.bfloat16, "triton") if GPU else ("cpu", torch.float32, "cpu")
BATCH_SIZE, LENGTH = (256 if GPU else 8), 259


@pytest.mark.parametrize("runner", [BACKEND, "reference", "compiled reference"])
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_op(benchmark, op, runner):
    dtype = torch.float32 if op.name in ("norms", "adamw") else DTYPE  # these work on master weights
    arguments = op.arguments(Draw(dtype, DEVICE), *op.workload(BATCH_SIZE, LENGTH))
    function = functools.partial(op.function, backend=runner.split()[-1])
    if runner == "compiled reference":
        function = torch.compile(function, fullgraph=True, dynamic=False)
    given, outputs = tensors_in(arguments), tensors_in(function(*arguments))
    leaves = [x for x in given if x.requires_grad]
    incoming = [torch.ones_like(y) for y in outputs]

    def run():
        outputs = tensors_in(function(*arguments))
        gradients = torch.autograd.grad(outputs, leaves, incoming) if leaves else ()
        if GPU:
            torch.cuda.synchronize()
        return *outputs, *gradients

    assert all(x.isfinite().all() for x in run())
    benchmark.group = op.name
    benchmark(run)
