"""Every op of the table, on every back end, against float64."""

import copy
import dataclasses
import inspect

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rffm_kernels
from rffm_kernels import arena
from rffm_kernels.equivalence import TOLERANCES, disagreements, in_float64, results, tensors_in
from rffm_kernels.table import OPS, Draw
from rffm_kernels.torch_internals import tree_map_only
from rffm_kernels.variants import Variant
from tests.support import GPU, device_of, needs_triton, python

each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=lambda dtype: str(dtype).removeprefix("torch."))
CASES = [pytest.param(op, case, id=f"{op.name}-{name}") for op in OPS.values() for name, case in op.cases.items()]


def odd_arguments(op, device, dtype=torch.float32):
    return op.arguments(Draw(dtype, device), *op.cases["odd"])


def test_every_public_op_is_in_the_table_and_in_torch_ops():
    helpers = {"rope_tables", "locate_tiles", "choose_backend"}
    functions = {name for name in rffm_kernels.__all__ if inspect.isfunction(getattr(rffm_kernels, name))}
    assert functions - helpers == set(OPS)
    assert all(hasattr(torch.ops.rffm, name) for name in OPS)


@each_dtype
@pytest.mark.parametrize(("op", "case"), CASES)
def test_equals_float64(op, case, backend, device, dtype):
    if backend == "triton" and not GPU and case == op.cases.get("width 64") and dtype != torch.float16:
        pytest.skip("the interpreter takes seconds on this case, and the others cover this dtype")
    assert disagreements(op, op.arguments(Draw(dtype, device), *case), backend, dtype) == {}


@each_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_equals_float64_on_the_cpu_arena(op, dtype, monkeypatch):
    """The other tests run on torch's allocator. Here every output is a block of the arena, full of NaN."""

    def poisoned(size):
        taken.append(size)
        (block := take(size)).fill(0xFF)
        return block

    take, taken = arena._take, []
    torch.use_deterministic_algorithms(False)
    monkeypatch.setattr(arena, "SMALLEST", 1)
    monkeypatch.setattr(arena, "_take", poisoned)
    for case in op.cases.values():
        assert disagreements(op, op.arguments(Draw(dtype, "cpu"), *case), "cpu", dtype) == {}
    assert taken or op.name in ("squared_norms", "adamw", "prepare_patches", "dc_offset")


@needs_triton
@each_dtype
@pytest.mark.parametrize("form", [Variant("triton"), Variant("triton", fused=False)], ids=["fused", "unfused"])
@pytest.mark.parametrize(("op", "case"), [case for case in CASES if "_block" in case.id])
def test_both_forms_of_a_block(op, case, form, dtype):
    if form.fused != (dtype == torch.float32) and not GPU:
        pytest.skip("this is the form that `triton` takes above")
    if case != op.cases["odd"] and not GPU:
        pytest.skip("the interpreter runs this form's kernels on the other cases above")
    assert disagreements(op, op.arguments(Draw(dtype, device_of("triton")), *case), form, dtype) == {}


@each_dtype
@pytest.mark.parametrize(("op", "case"), [case for case in CASES if "_block" in case.id])
def test_the_unfused_form_of_a_block_on_the_cpu(op, case, dtype):
    assert disagreements(op, op.arguments(Draw(dtype, "cpu"), *case), Variant("cpu", fused=False), dtype) == {}


@each_op
def test_strided_arguments(op, backend, device):
    def strided(x):
        return torch.stack([x.detach(), torch.zeros_like(x)], dim=-1)[..., 0].requires_grad_(x.requires_grad)

    updated_in_place = (0, 2, 3) if op.name == "adamw" else ()
    arguments = tuple(
        argument if i in updated_in_place else tree_map_only(torch.Tensor, strided, argument)
        for i, argument in enumerate(odd_arguments(op, device))
    )
    assert not all(x.is_contiguous() for x in tensors_in(arguments))
    assert disagreements(op, arguments, backend, torch.float32) == {}


@each_op
def test_opcheck(op, backend, device):
    """The public op, and every op that it launches, forward and backward."""
    dtype = torch.bfloat16 if op.name.endswith("_block") and backend == "triton" else torch.float32  # to be fused
    arguments = tree_map_only(  # opcheck takes NaN for a change of value
        torch.Tensor,
        lambda x: x.detach().nan_to_num().requires_grad_(x.requires_grad),
        odd_arguments(op, device, dtype),
    )
    values = tuple(x.residual if isinstance(x, rffm_kernels.Stream) else x for x in arguments)
    calls = {getattr(torch.ops.rffm, op.name).default: (values, {"backend": backend})}

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, launch, types, args=(), kwargs=None):
            if launch.namespace == "rffm":
                differentiable = launch.name().endswith("forward") and "block" not in launch.name()
                kept = tree_map_only(
                    torch.Tensor, lambda x: x.detach().clone().requires_grad_(differentiable and x.requires_grad), args
                )
                calls[launch] = kept, {}
            return launch(*args, **kwargs or {})

    with Record():
        results(op, copy.deepcopy(arguments), backend)
    assert len(calls) > 1 or backend == "reference" or op.name == "project"
    # The back ends share the fakes and the backward formulas that the compiler traces, so one of them takes that check.
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    for launch, (args, kwargs) in calls.items():
        traced = backend == "cpu" and not launch.name().startswith("rffm::_")
        found = torch.library.opcheck(launch, args, kwargs, test_utils=checks + ["test_aot_dispatch_dynamic"] * traced)
        assert set(found.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "op",
    [op for op in OPS.values() if op.name not in ("squared_norms", "adamw", "prepare_patches", "dc_offset")],
    ids=lambda op: op.name,
)
def test_gradients_agree_with_finite_differences(op):
    """The oracle's own backward pass."""
    arguments = in_float64(op, odd_arguments(op, "cpu"))
    leaves = [x for x in tensors_in(arguments) if x.requires_grad]
    for leaf in leaves:
        leaf.detach().nan_to_num_()

    def function(*_):
        return tuple(tensors_in(op.function(*arguments, backend="reference")))

    assert torch.autograd.gradcheck(function, leaves, fast_mode=True, check_undefined_grad=False)


def wrong_everywhere(x, tolerance):
    return x * (1 + 2 * tolerance)


def wrong_in_one_place(x, tolerance):
    x = x.clone()
    x.view(-1)[x.abs().argmax()] = 0
    return x


@each_op
@each_dtype
@pytest.mark.parametrize("fault", [wrong_everywhere, wrong_in_one_place])
@pytest.mark.parametrize("place", ["output", "gradient"])
def test_a_planted_bug_fails(op, dtype, fault, place):
    def planted(*arguments, backend):
        outputs = tensors_in(op.observe(op.function(*arguments, backend=backend)))
        leaves = [x for x in tensors_in(arguments) if x.requires_grad]
        if backend == "reference":
            return outputs
        if place == "gradient" and leaves:
            leaves[-1].register_hook(lambda gradient: fault(gradient.contiguous(), op.slack * TOLERANCES[dtype]))
            return outputs
        return [fault(outputs[0], op.slack * TOLERANCES[dtype]), *outputs[1:]]

    planted.__name__ = op.name
    assert disagreements(
        dataclasses.replace(op, function=planted, observe=list), odd_arguments(op, "cpu", dtype), "cpu", dtype
    )


@pytest.mark.parametrize("capability", ["default", "avx2", "avx512"])
def test_lower_instruction_sets(capability):
    from rffm_kernels.cpu import INSTRUCTION_SET

    builds = ["default", "avx2", "avx512", "avx512_bf16"]
    if builds.index(capability) >= builds.index(INSTRUCTION_SET):
        pytest.skip("this processor's best set is tested above, or it lacks this one")
    script = f"""
import itertools, torch
torch.cpu.get_capabilities = dict
from rffm_kernels import cpu, equivalence, table
assert cpu.INSTRUCTION_SET == {capability!r}
for op, dtype in itertools.product(table.OPS.values(), [torch.float32, torch.bfloat16]):
    for name, case in op.cases.items() if dtype == torch.float32 or not op.cpp_only else ():
        found = equivalence.disagreements(op, op.arguments(table.Draw(dtype, "cpu"), *case), "cpu", dtype)
        assert not found, (op.name, name, found)
"""
    result = python("-c", script, ATEN_CPU_CAPABILITY=capability)
    assert result.returncode == 0, result.stderr
