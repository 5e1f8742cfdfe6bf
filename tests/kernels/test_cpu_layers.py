"""The ops whose only kernel is C++ in float32, against torch's layers."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import rffm_kernels as ops
from rffm_kernels.equivalence import TOLERANCES, error, in_float64, tensors_in
from rffm_kernels.table import OPS, Draw

each_op = pytest.mark.parametrize("op", [op for op in OPS.values() if op.cpp_only], ids=lambda op: op.name)


@pytest.mark.parametrize("of_batch", [True, False])
def test_relu_norm_is_batch_norm(of_batch):
    x, weight, bias, mean, variance = OPS["relu_norm"].arguments(Draw(torch.float32, "cpu"), (40, 5), of_batch)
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


@each_op
def test_second_derivatives(op):
    def second(arguments, backend):
        leaves = [x for x in tensors_in(arguments) if x.requires_grad]
        loss = tensors_in(op.function(*arguments, backend=backend))[0].sin().sum()
        first = torch.autograd.grad(loss, leaves[0], create_graph=True)[0]
        return torch.autograd.grad(first.square().sum(), leaves[:2])

    arguments = op.arguments(Draw(torch.float32, "cpu"), *op.cases["odd"])
    pairs = zip(second(arguments, "cpu"), second(in_float64(op, arguments), "reference"), strict=True)
    assert max(error(*pair) for pair in pairs) < 20 * TOLERANCES[torch.float32]


@pytest.mark.parametrize("name", ["convolve", "relu_norm", "gru"])
def test_an_argument_of_another_size_is_refused(name):
    arguments = OPS[name].arguments(Draw(torch.float32, "cpu"), *OPS[name].cases["odd"])
    for i in range(3):
        with pytest.raises(ValueError, match="must"):
            OPS[name].function(*arguments[:i], arguments[i][..., 1:], *arguments[i + 1 :], backend="cpu")
