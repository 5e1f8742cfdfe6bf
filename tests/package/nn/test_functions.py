import importlib

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rffm
from rffm.nn.F import energy, evm, psd


def signal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=dtype)


@pytest.mark.parametrize(
    "path",
    [
        "F.energy.energy",
        "F.evm.evm",
        "F.psd.psd",
        "layers.flatten.Flatten",
        "layers.power_normalization.PowerNormalization",
        "model.base.Model",
        "model.cnn.CNN",
        "model.cldnn.CLDNN",
        "model.factory.build_model",
    ],
)
def test_long_and_short_import_paths_agree(path):
    package, module, name = path.split(".")
    short, long = (importlib.import_module(f"rffm.nn.{place}") for place in (package, f"{package}.{module}"))
    assert getattr(short, name) is getattr(long, name)


def test_energy_is_mean_power_times_samples_per_symbol():
    x = torch.tensor([[[[3.0, 0.0], [4.0, 1.0]], [[1.0, 1.0], [1.0, 1.0]]]])
    assert energy(x).tolist() == [[13, 2]]
    assert energy(x, sps=8).tolist() == [[104, 16]]


@pytest.mark.parametrize("dtype", [torch.int16, torch.float16])
def test_energy_of_narrow_types_does_not_overflow(dtype):
    assert energy(torch.full((1, 1, 2, 4), 1000, dtype=dtype)).item() == 2e6


def test_evm_is_the_distance_at_each_sample_and_broadcasts():
    x, y = signal(3, 2, 2, 9), signal(1, 2, 2, 9)
    assert_close(evm(x, y), torch.complex(*(x - y).split(1, dim=2)).abs())


def test_evm_has_a_finite_gradient_where_signals_are_equal():
    x = torch.tensor([[[[1.0, 3.0], [1.0, 4.0]]]], requires_grad=True)
    evm(x, torch.tensor([[[[1.0, 0.0], [1.0, 0.0]]]])).sum().backward()
    assert_close(x.grad, torch.tensor([[[[0, 0.6], [0, 0.8]]]]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_psd_is_the_squared_dft(dtype):
    x = signal(3, 1, 2, 15, dtype=dtype)
    expected = np.abs(np.fft.fft(x[:, :, 0].numpy() + 1j * x[:, :, 1].numpy())) ** 2
    assert_close(psd(x), torch.from_numpy(expected).to(dtype), rtol=1e-4, atol=1e-4)
    assert_close(psd(x).sum(2), 15**2 * energy(x))


def test_psd_has_a_gradient_at_silence():
    x = torch.zeros(1, 1, 2, 8, requires_grad=True)
    assert not torch.autograd.grad(psd(x).sum(), x)[0].any()


def test_an_empty_batch_gives_an_empty_result():
    x = torch.zeros(0, 1, 2, 8)
    assert (energy(x).shape, evm(x, x).shape, psd(x).shape) == ((0, 1), (0, 1, 1, 8), (0, 1, 8))


@pytest.mark.parametrize("function", [energy, psd, lambda x: evm(x, x)], ids=["energy", "psd", "evm"])
@pytest.mark.parametrize(
    "x",
    [signal(1, 2, 8), signal(1, 1, 3, 8), signal(1, 1, 2, 0), signal(1, 1, 2, 8).cfloat(), np.ones((1, 1, 2, 8))],
    ids=["3 axes", "3 rows", "no samples", "complex", "array"],
)
def test_what_is_no_signal_is_refused(function, x):
    with pytest.raises(ValueError, match="a signal") as caught:
        function(x)
    assert isinstance(caught.value, rffm.RffmError)


def test_shapes_that_one_function_refuses():
    with pytest.raises(ValueError, match="one channel"):
        psd(signal(1, 2, 2, 8))
    with pytest.raises(ValueError, match="a signal has shape"):
        energy(signal(1, 1, 2, 8, 3))
    with pytest.raises(ValueError, match="cannot be compared"):
        evm(signal(1, 1, 2, 8), signal(1, 1, 2, 9))
