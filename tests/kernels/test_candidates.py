"""Every variant that autotuning may choose, against float64."""

import itertools

import pytest
import torch

import rffm_kernels as ops
from rffm_kernels.equivalence import disagreements
from rffm_kernels.table import OPS, Draw
from rffm_kernels.variants import ATTENTION_TILE_SIZES, DEFAULT, Problem, Sizes, Tile, Variant
from tests.support import device_of

pytest.importorskip("triton")

from rffm_kernels.autotune import search_space
from rffm_kernels.triton import gemm

DEVICE, DTYPE = torch.device(device_of("triton")), torch.float16  # its tolerance is the tightest of the 16-bit dtypes
# The rows are aligned for TMA. No size fills its last tile, and a persistent program gets several.
CASES = {
    "attention_block": (Sizes(72, 2, 2, 64), [66]),
    "causal_attention": (Sizes(0, 2, 1, 128), [131]),  # wide heads have tile configs of their own
    "mlp_block": (Sizes(136, feed_forward=72, spare_memory=1), [259]),
}


def combined(name):
    """Yield variants in which all kernels take their n-th candidate at once."""
    changes = search_space(Problem(name, DEVICE, DTYPE, CASES[name][0]), has_tma=True, may_use_cudnn=False)
    groups = itertools.groupby((v for v in changes if v.tiles), key=lambda v: (v.tiles[0][0], v.saves_gate_up))
    kernels = [(saves, [variant.tiles[0] for variant in group]) for (_, saves), group in groups]
    for tiles in itertools.zip_longest(*(tiles for saves, tiles in kernels if not saves)):
        yield Variant("triton", tiles=tuple(filter(None, tiles)))
    for tile in (tile for saves, tiles in kernels if saves for tile in tiles):
        yield Variant("triton", saves_gate_up=True, tiles=(tile,))


@pytest.mark.parametrize(
    ("name", "variant"),
    [pytest.param(name, variant, id=f"{name}-{i}") for name in CASES for i, variant in enumerate(combined(name))],
)
def test_every_triton_candidate(name, variant):
    op = OPS[name]
    assert disagreements(op, op.arguments(Draw(DTYPE, DEVICE), *op.case(*CASES[name], 2)), variant, DTYPE) == {}


def test_tma_is_used_only_on_aligned_rows():
    tile, x = Tile(64, 128, 64, 4, 3, persistent=2), torch.ones(9 * 16 + 1, dtype=DTYPE, device=DEVICE)
    aligned, shifted, ragged = x[:-1].view(9, 16), x[1:].view(9, 16), x[:-1].view(12, 12)
    by_tma = [not torch.is_tensor(gemm.operands(tile, a, aligned)[0]) for a in (aligned, shifted, ragged, aligned[:0])]
    assert by_tma == [True, False, False, False]

    op, variant = OPS["mlp_block"], Variant("triton", tiles=(("project_swiglu", tile), ("project_residual", tile)))
    assert disagreements(op, op.arguments(Draw(DTYPE, DEVICE), 131, 13, 21), variant, DTYPE) == {}


def test_the_tile_map_gives_each_row_to_one_program():
    lengths = torch.randint(40, (70,), generator=torch.Generator().manual_seed(0)) ** 2 // 8
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int().to(DEVICE)
    tokens, group = int(offsets[-1]) + 70, 3
    tile_map = ops.locate_tiles(offsets, tokens, group, "triton").cpu()
    for tables, per_token in zip(tile_map, (group, 1), strict=True):
        for table, size in zip(tables, ATTENTION_TILE_SIZES, strict=True):
            start, length, written, tile = table[: tokens * per_token // size + len(offsets)].T
            rows = tile[:, None] * size + torch.arange(size)
            places = start[:, None] * per_token + rows
            assert torch.equal(places[rows < written[:, None] * per_token], torch.arange(tokens * per_token))
            assert torch.equal(places[rows < length[:, None] * per_token], torch.arange((tokens - 70) * per_token))


@pytest.mark.parametrize("group", [2, 1], ids=["own", "of other heads"])
def test_a_block_gives_the_same_with_a_tile_map(group):
    stream, offsets, *rest = OPS["attention_block"].arguments(Draw(DTYPE, DEVICE), [40, 3], 8, 2, 1, 32)
    maps = None, ops.locate_tiles(offsets, 43, group, "triton")
    assert torch.equal(
        *(ops.attention_block(stream, offsets, *rest, backend=DEFAULT, tile_map=x).value() for x in maps)
    )
