"""What the table cannot say: definitions against PyTorch's own, extreme values, refusals, and use in other models."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import rffm_kernels as ops
from rffm_kernels.equivalence import disagreements, results
from rffm_kernels.table import OPS, Draw

BY_NAME = {op.name: op for op in OPS}


def test_attention_is_sdpa_on_each_sequence(backend, device):
    q, k, v, offsets, longest = BY_NAME["causal_attention"].arguments(Draw(torch.float32, device), [4, 7], 4, 2, 32, 2)
    out = ops.causal_attention(q, k, v, offsets, longest, backend)
    for rows in slice(0, 4), slice(4, 11):
        heads = (x[rows].transpose(0, 1).repeat_interleave(4 // x.shape[1], dim=0) for x in (q, k, v))
        assert_close(out[rows], F.scaled_dot_product_attention(*heads, is_causal=True).transpose(0, 1))
    assert not out[11:].any()


def test_attention_over_many_sequences(backend, device):
    """More than one block of offsets, most of them empty."""
    op = BY_NAME["causal_attention"]
    q, k, v, offsets, longest = op.arguments(Draw(torch.float32, device), [3] + [0] * 257 + [2], 1, 1, 32)
    with torch.no_grad():
        expected = ops.causal_attention(q, k, v, offsets[[0, 1, -1]], longest, "reference")
        assert_close(ops.causal_attention(q, k, v, offsets, longest, backend), expected)


def test_attention_with_huge_scores(backend, device):
    op = BY_NAME["causal_attention"]
    q, *rest = op.arguments(Draw(torch.float32, device), [130], 1, 1, 32)
    found = results(op.function, (q.detach().mul(200).requires_grad_(), *rest), backend)
    assert all(x.isfinite().all() for x in found.values())


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("offsets", [[0, 9], [0, 5, 3], [1, 4], [0, -2]])
def test_impossible_offsets_are_refused(backend, offsets):
    x = torch.ones(8, 1, 4)
    with pytest.raises((ValueError, RuntimeError), match="offsets must rise"):
        ops.causal_attention(x, x, x, torch.tensor(offsets, dtype=torch.int32), 8, backend)


def test_swiglu_far_from_zero(backend, device):
    gate = torch.tensor([-1e4, -100, -88, -20, 0, 20, 88, 100, 1e4], device=device, requires_grad=True)
    assert (
        disagreements(BY_NAME["swiglu"], (gate, torch.ones_like(gate).requires_grad_()), backend, torch.float32) == {}
    )


@pytest.mark.parametrize("op", [op for op in OPS if op.name != "adamw"], ids=lambda op: op.name)
def test_nan_is_never_swallowed(op, backend, device):
    arguments = op.arguments(Draw(torch.float32, device), *op.cases["one"])
    first = arguments[0][0] if op.name == "norms" else arguments[0]
    for x in [first, arguments[2]] if op.name == "causal_attention" else [first]:
        x.detach().view(-1)[0] = math.nan
    assert results(op.function, arguments, backend)["output 0"].isnan().any()


def test_patch_mse_by_hand(backend, device):
    target = torch.tensor([[1.0, 3.0, math.nan], [5.0, 5.0, 5.0]], device=device)
    mask = ~target.isnan()
    loss = ops.patch_mse(torch.full_like(target, 0.5), target, mask, backend=backend)
    assert float(loss) == pytest.approx((1.5**2 + 0.5**2 + 3 * 0.5**2) / 5, rel=1e-5)


def test_a_constant_patch_normalizes_to_zero(backend, device):
    target = torch.full((1, 22), 1234.567, device=device)
    assert ops.patch_mse(torch.zeros_like(target), target, target > 0, backend=backend) == 0


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 3e38])
def test_a_norm_is_finite_where_its_tensor_is(value, backend, device):
    tensors = [torch.ones(5, device=device), torch.ones(20_000, device=device)]
    tensors[1][-2:] = value
    assert ops.norms(tensors, backend).isfinite().tolist() == [True, math.isfinite(value)]


def test_adamw_is_pytorchs(backend, device):
    draw = Draw(torch.float32, device)
    theirs = [draw.weight(5, 7), draw.weight(9)]
    optimizer = torch.optim.AdamW(theirs, lr=0.1, betas=(0.0, 0.999), eps=1e-3, weight_decay=0.3)
    ours = [x.detach().clone() for x in theirs]
    state = *([torch.zeros_like(x) for x in ours] for _ in range(2)), [draw.tensor(0.0) for _ in ours]
    settings = draw.tensor([[0.1, 0.0, 0.999, 1e-3, 0.3]] * 2, torch.float64)
    for _ in range(4):
        gradients = [draw.constant(*x.shape) for x in ours]
        ops.adamw(ours, gradients, *state, settings, draw.tensor(0.5, torch.float64), draw.tensor(True), backend)
        for parameter, gradient in zip(theirs, gradients, strict=True):
            parameter.grad = gradient
        torch.nn.utils.clip_grad_norm_(theirs, 0.5)
        optimizer.step()
    assert_close(ours, theirs)


def test_adamw_changes_nothing_after_a_non_finite_gradient(backend, device):
    arguments = BY_NAME["adamw"].arguments(Draw(torch.float32, device), [(3,), (5000,)])
    arguments[1][1][-1] = math.inf
    before = [[x.clone() for x in tensors] for tensors in arguments[:5]]
    gradient_norms, finite = ops.adamw(*arguments, backend)
    assert_close(list(arguments[:5]), before, rtol=0, atol=0)
    assert gradient_norms.isfinite().tolist() == [True, False]
    assert finite.all()


@pytest.mark.parametrize(("which", "value"), [(0, math.nan), (3, math.inf)])
def test_adamw_reports_a_non_finite_result(which, value, backend, device):
    arguments = BY_NAME["adamw"].arguments(Draw(torch.float32, device), [(3,), (5000,)])
    arguments[which][1][-1] = value
    assert ops.adamw(*arguments, backend)[1].tolist() == [True, False]


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
@pytest.mark.parametrize("spoil", [lambda x: x[..., :-1], lambda x: x.long(), lambda x: x.to("meta")])
def test_a_wrong_argument_is_refused(op, spoil, backend, device):
    arguments = list(op.arguments(Draw(torch.float32, device), *op.cases["odd"]))
    if op.name == "norms":  # it takes any shapes
        arguments[0][0] = spoil(arguments[0][0]).long()
    else:
        arguments[1] = (
            [spoil(arguments[1][0]), *arguments[1][1:]] if isinstance(arguments[1], list) else spoil(arguments[1])
        )
    with pytest.raises(ValueError, match="must"):
        op.function(*arguments, backend=backend)


class Borrower(torch.nn.Module):
    """Someone else's model, with batch dimensions and a fused projection."""

    def __init__(self, backend):
        super().__init__()
        self.backend, self.gain, self.inner = backend, torch.nn.Parameter(torch.ones(24)), torch.nn.Linear(24, 48)

    def forward(self, x):
        normed, x = ops.add_rms_norm(x, x.sin(), self.gain, backend=self.backend)
        return x + ops.swiglu(*self.inner(normed).chunk(2, dim=-1), backend=self.backend)


@pytest.mark.parametrize("autocast", [False, True])
def test_ops_work_in_another_compiled_model(autocast, backend, device):
    model, x = Borrower(backend).to(device), Draw(torch.float32, device).constant(2, 5, 24)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        actual = compiled(x)
        model.backend = "reference"
        expected = model(x)
    tolerance = {"rtol": 0.03, "atol": 0.1} if autocast else {}
    assert_close(actual, expected, **tolerance)
    assert_close(*(torch.autograd.grad(y.sum(), model.gain) for y in (actual, expected)), **tolerance)


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_cpu_bits_do_not_depend_on_the_threads(op):
    found, threads = [], torch.get_num_threads()
    workload = ([(300, 200), (70_000,)],) if op.name in ("norms", "adamw") else op.workload(2, 130)
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            found.append(results(op.function, op.arguments(Draw(torch.float32, "cpu"), *workload), "cpu"))
    finally:
        torch.set_num_threads(threads)
    assert_close(*found, rtol=0, atol=0)
