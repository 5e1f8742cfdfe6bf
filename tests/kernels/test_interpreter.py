"""The patches to Triton's interpreter still take hold."""

import pytest
import torch

from tests.support import GPU

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(GPU, reason="the kernels run natively")

import triton.language as tl  # noqa: E402

import rffm_kernels.triton  # noqa: E402, F401


@triton.jit
def copy(source, target, count):
    for i in range(count):
        tl.store(target + i, tl.load(source + i))


@triton.jit
def square(source, target):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(target + at, tl.dot(tl.load(source + at), tl.load(source + at)))


def test_bf16_rounds_to_nearest():
    x = torch.linspace(1, 2, 37)
    copy[(1,)](x, y := torch.empty(37, dtype=torch.bfloat16), 37)
    assert torch.equal(y, x.bfloat16())


def test_bf16_products_are_of_values():
    x = torch.linspace(-1, 2, 256).view(16, 16).bfloat16()
    square[(1,)](x, y := torch.empty(16, 16))
    torch.testing.assert_close(y, x.float() @ x.float())


def test_a_stray_store_is_caught():
    with pytest.raises(Exception, match="out-of-bounds"):
        copy[(1,)](torch.ones(8), torch.ones(16)[:7], 8)
