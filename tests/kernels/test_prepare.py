"""The preparation of patches, in C++ against the reference."""

import pytest
import torch
from torch.testing import assert_close

from rffm_kernels import prepare_patches


@pytest.mark.parametrize("remove_carrier", [False, True])
@pytest.mark.parametrize("shape", [(37, 9, 22), (16, 64, 32), (1, 1, 2), (3, 1, 2050), (0, 2, 4)], ids=str)
def test_the_cpu_equals_the_reference(shape, remove_carrier):
    generator, samples = torch.Generator().manual_seed(0), shape[1] * shape[2] // 2
    lengths = torch.randint(samples + 1, shape[:1], generator=generator)
    valid = (torch.arange(2 * samples) < 2 * lengths[:, None]).view(shape)
    gains = 10.0 ** torch.randint(-30, 30, (shape[0], 1, 1), generator=generator)
    patches = (torch.randn(shape, generator=generator) + 1) * gains * valid
    patches[:2, :1] = 0
    expected = prepare_patches(patches.clone(), lengths, remove_carrier, "reference")
    assert_close(prepare_patches(patches, lengths, remove_carrier, "cpu"), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_no_patch_depends_on_a_later_one_or_on_another_window(backend):
    patches, lengths = torch.randn(20, 8, 32, generator=torch.Generator().manual_seed(0)), torch.full((20,), 128)
    changed = patches.clone()
    changed[:, 5:] = 100 * changed[:, 5:].roll(1, 0)
    changed[:19, :5] = 0
    before, after = (prepare_patches(x, lengths, True, backend) for x in (patches, changed))
    assert torch.equal(before[19, :5], after[19, :5])
    assert not torch.equal(before[19, 5], after[19, 5])
