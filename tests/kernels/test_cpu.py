"""What is particular to the C++ back end: threads, blocking, and the memory that it keeps."""

import gc
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import rffm_kernels as ops
from rffm_kernels import arena
from rffm_kernels.backends import Sizes
from rffm_kernels.equivalence import TOLERANCES, disagreements, error, oracle, results
from rffm_kernels.table import OPS, Draw

each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)

# Past every block size: in tokens for a chunk, in depth for a GEMM, and in keys for attention.
LARGE = Sizes(width=531, query_heads=3, kv_heads=1, head_width=24, feed_forward=1101, patch_elements=22, row=1000)


@each_op
@pytest.mark.parametrize(("counts", "dtype"), [((1, 3), torch.float32), ((2,), torch.bfloat16)], ids=["32", "16"])
def test_large_cpu_cases_are_right_and_repeat_to_the_bit(op, counts, dtype, threads):
    def arguments():
        return op.arguments(Draw(dtype, "cpu"), *op.case(LARGE, [530, 111], 5))

    expected = oracle(op, arguments())
    for count in counts:
        threads(count)
        found = results(op, arguments(), "cpu")
        assert max(error(x, expected[name]) for name, x in found.items()) <= op.slack * TOLERANCES[dtype]
    assert_close(results(op, arguments(), "cpu"), found, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["convolve", "gru"])
def test_the_classifiers_ops_on_several_threads(name, threads):
    threads(3)
    for case in OPS[name].cases.values():
        arguments = OPS[name].arguments(Draw(torch.float32, "cpu"), *case)
        assert disagreements(OPS[name], arguments, "cpu", torch.float32) == {}


def wide_attention():
    """Each thread allocates its scratch memory inside the parallel region."""
    x = torch.zeros(2, 1, 1 << 21)
    ops.causal_attention(x, x, x, torch.tensor([0, 1, 2], dtype=torch.int32), 1, "cpu")


def deep_mlp():
    weight = torch.zeros(1 << 22, 1)
    ops.mlp_block(ops.Stream(torch.ones(1, 1)), torch.ones(1), weight, weight, weight.T, backend="cpu")


def deep_convolution():
    ops.convolve(torch.zeros(1, 1, 1, 1 << 20), torch.zeros(1, 1 << 20, 1, 7), backend="cpu")


def wide_gru_backward():
    inputs = torch.zeros(480, 1, 3 * 1024, requires_grad=True)
    ops.gru(inputs, torch.zeros(3 * 1024, 1024), torch.zeros(3 * 1024), "cpu").sum().backward()


@pytest.mark.skipif(sys.platform != "linux" or "ASAN_OPTIONS" in os.environ, reason="it limits the address space")
@pytest.mark.parametrize("call", [wide_attention, deep_mlp, deep_convolution, wide_gru_backward])
def test_running_out_of_memory_in_a_cpu_kernel_is_a_memory_error(call, threads):
    import resource

    threads(2)
    x = torch.ones(1 << 16)
    expected = ops.swiglu(x, x, "cpu")  # which starts the threads
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (200 << 20), limits[1]))
    try:
        with pytest.raises(MemoryError, match="could not allocate"):
            call()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert torch.equal(ops.swiglu(x, x, "cpu"), expected)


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
