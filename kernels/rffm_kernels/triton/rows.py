"""What the row kernels share: a program takes a tile of whole rows."""

from typing import NamedTuple

import triton
import triton.language as tl

TILE = 2048  # elements: 16 for each thread of four warps
MAX_PARTIAL_SUMS = 1024  # programs of a kernel that sums over rows: enough to fill a GPU, few enough to add up after


class Tiling(NamedTuple):
    rows: int
    columns: int

    @classmethod
    def of(cls, width: int, elements: int = TILE) -> "Tiling":
        columns = triton.next_power_of_2(width)
        return cls(max(1, elements // columns), columns)

    def tiles(self, rows: int) -> int:
        return triton.cdiv(rows, self.rows)

    def summing_programs(self, rows: int) -> int:
        return min(self.tiles(rows), MAX_PARTIAL_SUMS)

    @property
    def options(self) -> dict[str, int]:
        return {"ROWS": self.rows, "COLUMNS": self.columns, "num_warps": min(16, max(4, self.columns // 512))}


@triton.jit
def tile_at(tile, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The tile's rows (ROWS, 1), its columns (1, COLUMNS), and which of its elements exist."""
    row = (tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < WIDTH)


@triton.jit
def read(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def read_halves(pointers, mask, HALF: tl.constexpr):
    return read(pointers, mask), read(pointers + HALF, mask)


@triton.jit
def write_halves(pointers, a, b, mask, HALF: tl.constexpr):
    tl.store(pointers, a, mask)
    tl.store(pointers + HALF, b, mask)
