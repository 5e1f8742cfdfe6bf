"""What is particular to the C++ back end: threads, blocking, and the memory that it keeps."""

import gc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rffm_kernels import arena
from rffm_kernels.backends import Sizes
from rffm_kernels.equivalence import disagreements, results
from rffm_kernels.table import OPS, Draw

each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)

# Past every block size: in tokens for a chunk, in depth for a product, and in keys for attention.
LARGE = Sizes(width=531, query_heads=3, kv_heads=1, head_width=24, feed_forward=1101, patch_elements=22, row=1000)


@each_op
@pytest.mark.parametrize(("count", "dtype"), [(1, torch.float32), (3, torch.float32), (2, torch.bfloat16)])
def test_large_cpu_cases_are_right_and_repeat_to_the_bit(op, count, dtype, threads):
    def arguments():
        return op.arguments(Draw(dtype, "cpu"), *op.case(LARGE, [700, 411], 5))

    threads(count)
    assert disagreements(op, arguments(), "cpu", dtype) == {}
    assert_close(results(op, arguments(), "cpu"), results(op, arguments(), "cpu"), rtol=0, atol=0, equal_nan=True)


@given(
    lengths=st.lists(st.integers(0, 140), min_size=1, max_size=3),
    widths=st.tuples(*[st.integers(8, 140)] * 2),
    heads=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(2, 20)),
)
def test_cpu_blocks_at_any_size(lengths, widths, heads):
    group, kv_heads, half = heads
    sizes = Sizes(widths[0], group * kv_heads, kv_heads, 2 * half, widths[1])
    for op in OPS["attention_block"], OPS["mlp_block"]:
        arguments = op.arguments(Draw(torch.float32, "cpu"), *op.case(sizes, [3, *lengths], 2))
        assert disagreements(op, arguments, "cpu", torch.float32) == {}


def test_the_cpu_back_end_obeys_torchs_threads(threads):
    from rffm_kernels import cpu

    for count in 5, 1:
        threads(count)
        OPS["swiglu"].function(torch.ones(3), torch.ones(3), "cpu")
        assert cpu._library.omp_get_max_threads() == count


@pytest.fixture
def fresh_arena():
    torch.use_deterministic_algorithms(False)
    arena.release()


@pytest.mark.usefixtures("fresh_arena")
def test_the_arena_reuses_only_what_nothing_refers_to():
    like = torch.empty(0)
    first, second = (arena.empty(like, (100_000,)).fill_(i) for i in range(2))
    address, view = first.data_ptr(), first[5:]
    del first
    assert arena.empty(like, (100_000,)).fill_(7).data_ptr() != address
    assert not view.any()
    del view, second
    gc.collect()
    assert arena.empty(like, (200_000,)).data_ptr() == address  # both blocks, joined


@pytest.mark.usefixtures("fresh_arena")
def test_live_tensors_never_overlap_and_outlast_a_release():
    generator, live = torch.Generator().manual_seed(0), {}
    for number in range(300):
        slot, size = torch.randint(1, 13, (2,), generator=generator).tolist()
        live[slot] = number, arena.empty(torch.empty(0), (size * 20_000,)).fill_(number)
    assert max(x.data_ptr() for _, x in live.values()) - min(x.data_ptr() for _, x in live.values()) < 20e6
    arena.release()
    assert all((x == number).all() for number, x in live.values())


@pytest.mark.usefixtures("fresh_arena")
def test_outgrown_regions_are_given_back():
    for megabytes in 300, 400, 500:
        arena.empty(torch.empty(0), (megabytes << 18,))
    assert len(arena._regions) == 1
