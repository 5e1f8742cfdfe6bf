import pytest
import torch
from torch.testing import assert_close

from rffm.nn.F import energy
from rffm.nn.layers import Flatten, PowerNormalization
from rffm.nn.layers.batch_norm import BatchNorm1d

SIGNAL = torch.randn(3, 2, 2, 17, generator=torch.Generator().manual_seed(0))


def test_flatten_is_row_major():
    assert Flatten()(torch.arange(12).view(1, 3, 2, 2)).tolist() == [list(range(12))]
    assert Flatten()(SIGNAL.transpose(1, 3)[:0]).shape == (0, 68)


def test_preserving_time_puts_every_i_before_every_q():
    rows = Flatten(preserve_time=True)(torch.arange(12).view(1, 3, 2, 2))
    assert rows.tolist() == [[[0, 4, 8, 2, 6, 10], [1, 5, 9, 3, 7, 11]]]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (Flatten(), (4,)),
        (Flatten(True), (1, 2, 8)),
        (PowerNormalization(), (1, 2, 8)),
        (PowerNormalization(), (1,) * 4),
    ],
)
def test_wrong_shapes_are_refused(layer, shape):
    with pytest.raises(ValueError, match="shape"):
        layer(torch.ones(shape))


@pytest.mark.parametrize("gain", [1e-30, 1e-4, 1, 1e30])
def test_power_normalization_and_its_gradient_at_any_gain(gain):
    x, wide = (SIGNAL * gain).requires_grad_(), SIGNAL.double().requires_grad_()
    y, expected = PowerNormalization()(x), wide / energy(wide).sqrt()[..., None, None]
    assert_close(y, expected.float())
    assert_close(energy(y), torch.ones(3, 2))
    gradients = torch.autograd.grad([y.sum(), expected.sum()], [x, wide])
    assert_close(gradients[0] * gain, gradients[1].float())


@pytest.mark.parametrize("gain", [1e-4, 1e4])
def test_power_normalization_in_float16(gain):
    y = PowerNormalization()((SIGNAL * gain).half())
    assert_close(y, PowerNormalization()(SIGNAL).half(), rtol=0, atol=3e-3)


def test_power_normalization_of_integers():
    assert_close(
        PowerNormalization()(torch.full((1, 1, 2, 3), -128, dtype=torch.int8)), -torch.ones(1, 1, 2, 3) / 2**0.5
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_silence_stays_zero_with_a_finite_gradient(dtype):
    x = torch.cat([SIGNAL, 0 * SIGNAL]).to(dtype).requires_grad_()
    y = PowerNormalization()(x)
    assert not y[3:].any()
    assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()


def test_power_normalization_has_second_derivatives():
    assert torch.autograd.gradgradcheck(PowerNormalization(), SIGNAL[:1, :1, :, :3].double().requires_grad_())


def test_batch_norm_takes_one_example_by_its_running_statistics():
    norm, x = BatchNorm1d(17), SIGNAL[:, 0, 0]
    assert_close(norm(x), torch.nn.BatchNorm1d(17)(x))
    mean = norm.running_mean.clone()
    assert_close(norm(x[:1]), norm.eval()(x[:1]))
    assert torch.equal(norm.running_mean, mean)
