"""The classifiers' ops, which have a kernel only in C++ and float32: against float64, and against torch's layers."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten

import rffm_kernels as ops
from rffm_kernels.equivalence import TOLERANCES, disagreements, error, in_float64, results, tensors_in
from rffm_kernels.table import OPS, Draw, Op
from tests.support import python


def convolution(draw, shape, outputs, height, taps, bias=True):
    weight = draw.weight(outputs, shape[-1], height, taps)
    return draw.activation(*shape), weight, draw.weight(outputs) if bias else None


def norm(draw, shape, of_batch=True):
    moments = (None, None) if of_batch else (draw.constant(shape[-1]), draw.constant(shape[-1]).exp())
    return draw.activation(*shape), draw.weight(shape[-1]), draw.weight(shape[-1]), *moments


def recurrence(draw, examples, length, width):
    return draw.activation(examples, length, 3 * width), draw.weight(3 * width, width), draw.weight(3 * width)


CONVOLUTIONS = {
    "odd": ((3, 2, 37, 21), 19, 1, 7),
    "both rows": ((2, 2, 50, 256), 80, 2, 7),
    "many blocks": ((9, 2, 131, 50), 50, 1, 7),
    "one channel": ((3, 2, 41, 1), 70, 1, 7, False),
    "one tap": ((3, 2, 61, 50), 33, 2, 1),
    "five taps": ((2, 3, 9, 6), 5, 3, 5),
    "shorter than the taps": ((5, 2, 1, 8), 3, 2, 7),
    "empty": ((0, 2, 5, 8), 3, 1, 7),
}
NORMS = {"odd": ((3, 47, 50),), "many": ((2001, 21),), "given": ((70, 37), False), "empty": ((0, 8), False)}
RECURRENCES = {"odd": (29, 7, 11), "wide": (3, 4, 37), "long": (2, 200, 16), "one": (1, 1, 1), "empty": (0, 3, 2)}
LAYERS = [
    Op(ops.convolve, convolution, CONVOLUTIONS, case=None, slack=3),
    Op(ops.relu_norm, norm, NORMS, case=None),
    Op(ops.gru, recurrence, RECURRENCES, case=None),
]
CASES = [pytest.param(op, case, id=f"{op.name}-{name}") for op in LAYERS for name, case in op.cases.items()]
each_op = pytest.mark.parametrize("op", LAYERS, ids=lambda op: op.name)


def arguments_of(op, case=None):
    return op.arguments(Draw(torch.float32, "cpu"), *(case or op.cases["odd"]))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(("op", "case"), CASES)
def test_equals_float64_and_repeats_to_the_bit(op, case, count, threads):
    threads(count)
    assert disagreements(op, arguments_of(op, case), "cpu", torch.float32) == {}
    assert_close(*(results(op, arguments_of(op, case), "cpu") for _ in range(2)), rtol=0, atol=0)


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_lower_instruction_sets(capability):
    if capability == "avx2" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("this processor's best set is tested above, or it lacks this one")
    script = """
from tests.kernels.test_cpu_layers import *
for op, case in (row.values for row in CASES):
    found = disagreements(op, arguments_of(op, case), "cpu", torch.float32)
    assert not found, (op.name, case, found)
"""
    result = python("-c", script, ATEN_CPU_CAPABILITY=capability)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("of_batch", [True, False])
def test_relu_norm_is_batch_norm(of_batch):
    x, weight, bias, mean, variance = norm(Draw(torch.float32, "cpu"), (40, 5), of_batch)
    expected = F.batch_norm(x.relu(), mean, variance, weight, bias, training=of_batch)
    assert_close(ops.relu_norm(x, weight, bias, mean, variance)[0], expected)


def test_a_small_variance_about_a_large_mean():
    x = 100 + Draw(torch.float32, "cpu").constant(5000, 3) / 100
    _, mean, variance = ops.relu_norm(x, torch.ones(3), torch.zeros(3), backend="cpu")
    assert_close((variance.double(), mean.double()), torch.var_mean(x.double(), 0, correction=0), rtol=1e-5, atol=0)


@pytest.mark.parametrize("gain", [1, 1e4])
def test_gru_is_torchs(gain):
    layer, x = torch.nn.GRU(4, 11, batch_first=True), Draw(torch.float32, "cpu").constant(3, 9, 4) * gain
    inputs = F.linear(x, layer.weight_ih_l0, layer.bias_ih_l0)
    assert_close(ops.gru(inputs, layer.weight_hh_l0, layer.bias_hh_l0), layer(x)[0], rtol=0, atol=1e-4)


@pytest.mark.parametrize("op", [*LAYERS, OPS["project"]], ids=lambda op: op.name)
def test_second_derivatives(op):
    def second(arguments, backend):
        leaves = [x for x in tensors_in(arguments) if x.requires_grad]
        loss = tensors_in(op.function(*arguments, backend=backend))[0].sin().sum()
        first = torch.autograd.grad(loss, leaves[0], create_graph=True)[0]
        return torch.autograd.grad(first.square().sum(), leaves[:2])

    arguments = arguments_of(op)
    pairs = zip(second(arguments, "cpu"), second(in_float64(op, arguments), "reference"), strict=True)
    assert max(error(*pair) for pair in pairs) < 20 * TOLERANCES[torch.float32]


@each_op
def test_opcheck(op):
    checks = torch.library.opcheck(getattr(torch.ops.rffm, op.name).default, arguments_of(op), {"backend": "cpu"})
    assert set(checks.values()) == {"SUCCESS"}


@each_op
def test_nan_is_never_swallowed(op):
    arguments = arguments_of(op)
    arguments[0].detach().view(-1)[0] = torch.nan
    assert results(op, arguments, "cpu")["output 0"].view(-1)[0].isnan()


@each_op
@pytest.mark.parametrize(
    "spoil",
    [lambda x: x[..., None], lambda x: x[..., 1:], lambda x: x.to(torch.uint8), lambda x: x.to("meta")],
    ids=["axes", "size", "type", "device"],
)
def test_every_wrong_argument_is_refused(op, spoil):
    leaves, structure = tree_flatten(arguments_of(op))
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            with pytest.raises(ValueError, match="must"):
                op.function(*structure.unflatten([*leaves[:i], spoil(leaf), *leaves[i + 1 :]]), backend="cpu")
