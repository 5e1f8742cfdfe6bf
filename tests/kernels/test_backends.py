import pytest
import torch

import rffm_kernels as ops
from tests.support import needs_triton, python

CPU = torch.device("cpu")


def test_auto_takes_the_cpp_on_a_cpu():
    assert ops.choose_backend("auto", CPU).backend == "cpu"


def test_auto_leaves_small_tensors_to_torch():
    def by_kernel(size, backend):
        x = torch.ones(size, requires_grad=True)
        return "rffm" in type(ops.swiglu(x, x, backend).grad_fn).__name__

    assert (by_kernel(8, "auto"), by_kernel(1 << 20, "auto"), by_kernel(8, "cpu")) == (False, True, True)


def test_an_eager_op_does_not_import_the_compiler():
    script = "import sys, torch, rffm_kernels; rffm_kernels.swiglu(*torch.ones(2, 3), 'cpu'); print(*sys.modules)"
    imported = set(python("-c", script).stdout.split())
    assert "rffm_kernels.cpu" in imported
    assert not imported & {"torch._dynamo", "sympy"}


def test_only_auto_falls_back():
    x = torch.ones(3, dtype=torch.float64)
    assert ops.swiglu(x, x).dtype == torch.float64
    with pytest.raises(ops.BackendError, match=r"cpu back end cannot run.*float64"):
        ops.swiglu(x, x, backend="cpu")
    with pytest.raises(ops.BackendError, match="unknown back end 'cuda'"):
        ops.swiglu(x, x, backend="cuda")


@needs_triton
def test_triton_refuses_wide_heads():
    with pytest.raises(ops.BackendError, match="up to 128, not 256"):
        ops.choose_backend("triton", CPU, head_width=256)


def test_without_the_cpp_or_triton_auto_says_so_once():
    script = """
import sys, torch
for name in "triton", *(f"rffm_kernels.cpu._{build}" for build in ("default", "avx2", "avx512", "avx512_bf16")):
    sys.modules[name] = None
import rffm_kernels as ops
x = torch.ones(512, 512)
print(float(ops.swiglu(x, x).mean() + ops.project(x, [x])[0].mean()))
for name in "cpu", "triton":
    try:
        ops.swiglu(x, x, name)
    except ops.BackendError as error:
        print(error)
"""
    result = python("-c", script)
    value, cpu, triton = result.stdout.splitlines()
    assert float(value) == pytest.approx(0.7310586 + 512)
    assert "was not built" in cpu
    assert triton.startswith("the triton back end cannot run")
    assert result.stderr.count("Using the reference back end") == 1
