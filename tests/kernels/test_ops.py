"""What the table cannot say: definitions against PyTorch's own, extreme values, refusals, and use in other models."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten

import rffm_kernels as ops
from rffm_kernels.equivalence import disagreements, results, tensors_in
from rffm_kernels.table import OPS, Draw


def test_attention_is_sdpa_on_each_sequence(backend, device):
    q, k, v, offsets, longest = OPS["causal_attention"].arguments(Draw(torch.float32, device), [4, 7], 4, 2, 32, 2)
    out = ops.causal_attention(q, k, v, offsets, longest, backend)
    for rows in slice(0, 4), slice(4, 11):
        heads = (x[rows].transpose(0, 1).repeat_interleave(4 // x.shape[1], dim=0) for x in (q, k, v))
        assert_close(out[rows], F.scaled_dot_product_attention(*heads, is_causal=True).transpose(0, 1))
    assert not out[11:].any()


def test_attention_over_many_sequences(backend, device):
    """Most of them are empty."""
    op = OPS["causal_attention"]
    q, k, v, offsets, longest = op.arguments(Draw(torch.float32, device), [3] + [0] * 33 + [2], 1, 1, 32)
    with torch.no_grad():
        expected = ops.causal_attention(q, k, v, offsets[[0, 1, -1]], longest, "reference")
        assert_close(ops.causal_attention(q, k, v, offsets, longest, backend), expected)


def test_attention_with_huge_scores(backend, device):
    op = OPS["causal_attention"]
    q, *rest = op.arguments(Draw(torch.float32, device), [130], 1, 1, 32)
    found = results(op, (q.detach().mul(200).requires_grad_(), *rest), backend)
    assert all(x.isfinite().all() for x in found.values())


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("offsets", [[0, 9], [0, 5, 3], [1, 4], [0, -2]])
def test_impossible_offsets_are_refused(backend, offsets):
    x = torch.ones(8, 1, 4)
    with pytest.raises((ValueError, RuntimeError), match="offsets must rise"):
        ops.causal_attention(x, x, x, torch.tensor(offsets, dtype=torch.int32), 8, backend)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("name", "place"), [("causal_attention", 4), ("attention_block", 2)])
def test_a_sequence_longer_than_max_length_is_refused(name, place, backend):
    arguments = list(OPS[name].arguments(Draw(torch.float32, "cpu"), *OPS[name].cases["odd"]))
    arguments[place] -= 1
    with pytest.raises(RuntimeError, match="by at most max_length"):
        OPS[name].function(*arguments, backend=backend)


@pytest.mark.parametrize("name", ["attention_block", "mlp_block"])
def test_a_block_as_a_torch_op_takes_and_returns_the_streams_value(name):
    stream, *rest = OPS[name].arguments(Draw(torch.float32, "cpu"), *OPS[name].cases["odd"])
    assert_close(getattr(torch.ops.rffm, name)(stream.residual, *rest), OPS[name].function(stream, *rest).value())


def test_swiglu_far_from_zero(backend, device):
    gate = torch.tensor([-1e4, -100, -88, -20, 0, 20, 88, 100, 1e4], device=device, requires_grad=True)
    assert disagreements(OPS["swiglu"], (gate, torch.ones_like(gate).requires_grad_()), backend, torch.float32) == {}


@pytest.mark.parametrize("op", [op for op in OPS.values() if op.name != "adamw"], ids=lambda op: op.name)
def test_nan_is_never_swallowed(op, backend, device):
    arguments = op.arguments(Draw(torch.float32, device), *op.cases["one"])
    first = tensors_in(arguments)[0]
    for x in [first, arguments[2]] if op.name == "causal_attention" else [first]:
        x.detach().view(-1)[0] = math.nan
    assert results(op, arguments, backend)["output 0"].isnan().any()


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
    x = torch.ones(2, 1000, device=device)
    x[1, -2:] = value
    assert ops.squared_norms(x, backend).isfinite().tolist() == [True, math.isfinite(value)]


def test_adamw_on_flat_buffers_is_pytorchs(backend, device):
    draw = Draw(torch.float32, device)
    theirs = [draw.weight(50, 70), draw.weight(0), draw.weight(9)]
    optimizer = torch.optim.AdamW(theirs, lr=0.1, betas=(0.0, 0.999), eps=1e-3, weight_decay=0.3)
    layout = ops.Layout(theirs)
    parameters, gradients, means, squares = (layout.zeros() for _ in range(4))
    layout.gather(theirs, parameters)
    settings, steps = draw.tensor([[1, 0.1, 0.0, 0.999, 1e-3, 0.3]] * 3, torch.float64), draw.tensor([0.0] * 3)
    for _ in range(4):
        for parameter in theirs:
            parameter.grad = draw.constant(*parameter.shape)
        layout.gather([parameter.grad for parameter in theirs], gradients)
        gate = draw.tensor(0.5), draw.tensor(True)
        ops.adamw(parameters, gradients, means, squares, steps, layout.owners, settings, *gate, backend)
        torch.nn.utils.clip_grad_norm_(theirs, 0.5)
        optimizer.step()
    assert_close(layout.views(parameters), theirs)


def test_adamw_changes_nothing_after_a_non_finite_gradient(backend, device):
    arguments = OPS["adamw"].arguments(Draw(torch.float32, device), 2, 100)
    arguments[1][1, -1] = math.inf
    before = [x.clone() for x in arguments]
    gradient_squares, finite = ops.adamw(*arguments, backend)
    assert_close(list(arguments), before, rtol=0, atol=0)
    assert gradient_squares.isfinite().tolist() == [True, False]
    assert finite.all()


@pytest.mark.parametrize(("which", "value"), [(0, math.nan), (3, math.inf)])
def test_adamw_reports_a_non_finite_result(which, value, backend, device):
    """One NaN among finite values, which a maximum on a GPU would skip."""
    arguments = OPS["adamw"].arguments(Draw(torch.float32, device), 2, 100)
    arguments[which][1, -1] = value
    assert ops.adamw(*arguments, backend)[1].tolist() == [True, False]


@pytest.mark.parametrize("op", [op for op in OPS.values() if op.name != "squared_norms"], ids=lambda op: op.name)
@pytest.mark.parametrize(
    "spoil",
    [lambda x: x[..., None], lambda x: x.to(torch.uint8), lambda x: x.to("meta")],
    ids=["shape", "dtype", "device"],
)
def test_every_wrong_argument_is_refused(op, spoil, backend, device):
    leaves, structure = tree_flatten(op.arguments(Draw(torch.float32, device), *op.cases["odd"]))
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            with pytest.raises(ValueError, match="must"):
                op.function(*structure.unflatten([*leaves[:i], spoil(leaf), *leaves[i + 1 :]]), backend=backend)


def test_forward_mode_derivatives_are_right_or_refused():
    x = torch.ones(3)
    assert_close(*(torch.func.jvp(lambda x, b=b: ops.swiglu(x, x, b), (x,), (x,)) for b in ("auto", "reference")))
    with pytest.raises(ops.BackendError, match="forward-mode"):
        torch.func.jvp(lambda x: ops.swiglu(x, x, "cpu"), (x,), (x,))


def test_a_second_derivative_is_refused_and_not_left_out():
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="has no derivative"):
        torch.autograd.grad(ops.swiglu(x, x, "cpu").sum(), x, create_graph=True)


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
    compiled = torch.compile(model, fullgraph=True, dynamic=autocast, backend="aot_eager")
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        actual = compiled(x)
        model.backend = "reference"
        expected = model(x)
    tolerance = {"rtol": 0.03, "atol": 0.1} if autocast else {}
    assert_close(actual, expected, **tolerance)
    assert_close(*(torch.autograd.grad(y.sum(), model.gain) for y in (actual, expected)), **tolerance)
