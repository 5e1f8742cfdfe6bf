"""What the preparation of patches promises. test_equivalence.py holds each back end to the reference."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from rffm_kernels import dc_offset, prepare_patches

TIME, WHOLE = torch.arange(1024), torch.tensor([1024])


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def cut(signal, size):
    """One window of a complex signal, with noise 20 dB under unit power."""
    return (torch.view_as_real(signal + 0j) + noise(1024, 2) / 14).view(1, -1, 2 * size)


def keyed(frequency):
    return (noise(128) > 0).repeat_interleave(8) * torch.exp(2j * torch.pi * frequency * TIME + 1j)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.float32], ids=str)
def test_stored_samples_of_any_gain_become_patches_and_their_mask(backend, device, dtype):
    gain = torch.tensor([1e-30, 1, 1e30])[:, None, None] if dtype.is_floating_point else torch.iinfo(dtype).max / 8
    patches, lengths = ((noise(3, 5, 32) + 1) * gain).to(device, dtype), torch.tensor([80, 80, 41], device=device)
    patches[0, 0], mask = 0, torch.empty(3, 5, 32, dtype=torch.bool, device=device)
    expected = prepare_patches(patches.double(), lengths, True, True, backend="reference")
    assert_close(prepare_patches(patches, lengths, True, True, mask, backend), expected, rtol=1e-4, atol=1e-4)
    assert mask.flatten(1).tolist() == [[True] * 160] * 2 + [[True] * 82 + [False] * 78]
    assert not expected[~mask].any() and not expected[0, 0].any()


def test_no_patch_depends_on_a_later_one_or_on_another_window(backend, device):
    patches, lengths = (noise(2, 8, 32) + 1).to(device), torch.full((2,), 128, device=device)
    changed = patches.clone()
    changed[0], changed[1, 5:] = 0, 100
    before, after = (prepare_patches(x, lengths, True, True, backend=backend) for x in (patches, changed))
    assert torch.equal(before[1, :5], after[1, :5])
    assert not torch.equal(before[1, 5], after[1, 5])


@pytest.mark.parametrize("dc", [0.2j, 1 - 1j])
def test_a_dc_offset_changes_neither_the_level_nor_the_carrier_that_a_model_sees(dc):
    def deviation(remove_dc):
        clean, offset = (prepare_patches(cut(keyed(0.2) + x, 16), WHOLE, True, remove_dc)[0, 24:] for x in (0, dc))
        clean, offset = (torch.view_as_complex(x.unflatten(1, (-1, 2))) for x in (clean, offset))
        turn = (offset * clean.conj()).sum(1, keepdim=True).sgn()  # the first patches leave their phase behind
        return (offset - clean * turn).abs().square().mean().sqrt()

    assert deviation(True) < 0.04 and deviation(False) > 0.25


@pytest.mark.parametrize(
    ("signal", "expected"),
    [
        pytest.param(keyed(0.2) + 0.2j, 0.2j, id="under a signal"),
        pytest.param(0 * TIME + 0.5 - 1j, 0.5 - 1j, id="in silence"),
        pytest.param(keyed(0), 0, id="OOK at 0 Hz"),
        pytest.param((1 + 0.3 * (TIME / 5).sin()) * 1j, 0, id="AM at 0 Hz"),
        pytest.param(torch.exp(2j * torch.pi * TIME / 4000), 0, id="a carrier near 0 Hz"),
        pytest.param(torch.exp(2j * torch.pi * TIME / 400), 0, id="a mean by chance"),
    ],
)
def test_a_mean_is_a_dc_offset_unless_it_is_part_of_the_signal(signal, expected):
    assert complex(*dc_offset(cut(signal, 128), WHOLE)[0]) == pytest.approx(expected, abs=0.01)


def test_a_constant_window_is_left_as_it_is(backend, device):
    patches, lengths = torch.tensor([0.1, 0.0], device=device).repeat(1, 4, 8), torch.tensor([32], device=device)
    assert_close(prepare_patches(patches, lengths, True, True, backend=backend), 10 * patches)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [lambda f, x: make_fx(f)(x), torch.jit.trace], ids=["make_fx", "jit"])
def test_a_traced_graph_keeps_the_preparation(trace):
    def prepare(x):
        return prepare_patches(x - dc_offset(x, WHOLE).repeat(1, 128), WHOLE, True)

    other = cut(100 * keyed(0.3) + 50, 128)
    assert_close(trace(prepare, cut(keyed(0.1), 128))(other), prepare(other), rtol=1e-3, atol=1e-3)
