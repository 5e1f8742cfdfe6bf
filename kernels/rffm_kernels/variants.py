"""What autotuning chooses between, and the classes of calls that it chooses for."""

import math
from typing import NamedTuple

import torch

ATTENTION_TILE_SIZES = (16, 32, 64, 128)  # of queries, or of keys: those that a tile map covers
SQUARES_WIDTH = 64  # a fused block sums squares over this many columns at a time
UNFUSED, CUDNN = "unfused", "cudnn"  # the names of the two variants that are no back end's own kernels


class Sizes(NamedTuple):
    """A class of calls that share one variant. An op leaves at zero what does not matter to it."""

    width: int = 0
    query_heads: int = 0
    kv_heads: int = 0
    head_width: int = 0
    feed_forward: int = 0
    patch_elements: int = 0
    row: int = 0  # of a flat buffer
    tokens: int = 0  # see token_class
    length: int = 0  # see length_class
    spare_memory: int = 0  # 1 where a block may keep more for its backward pass


class Problem(NamedTuple):
    op: str
    device: torch.device
    dtype: torch.dtype
    sizes: Sizes


def token_class(tokens: int) -> int:
    """Return one of two token counts: few enough that the tiles barely fill a GPU, or too many for its L2 cache."""
    return 4096 if tokens <= 16384 else 32768


def length_class(tokens: int, sequences: int, max_length: int) -> int:
    """Return a power of 4 near the mean length, negated where over an eighth of a padded batch would be padding."""
    length = 64
    while length < 4096 and tokens > 2 * length * sequences:
        length *= 4
    return length if 8 * tokens >= 7 * sequences * max_length else -length


class Tile(NamedTuple):
    """The tile config of one GEMM or attention kernel."""

    rows: int
    columns: int
    depth: int  # of one step along K; attention takes a whole head
    warps: int
    stages: int
    persistent: int = 0  # if not 0, so many programs on each SM loop over the tiles, and load their operands by TMA

    def __str__(self) -> str:
        shape, per_sm = "x".join(str(size) for size in self[:3] if size), self.persistent
        return f"{shape} {self.warps} warps {self.stages} stages" + (f" persistent x{per_sm}" if per_sm else "")

    @property
    def options(self) -> dict[str, int]:
        """The keyword arguments of a launch."""
        options = {"ROWS": self.rows, "COLUMNS": self.columns, "num_warps": self.warps, "num_stages": self.stages}
        return options | {"DEPTH": self.depth, "PERSISTENT": self.persistent > 0} if self.depth else options


class Variant(NamedTuple):
    """One way to run an op. Given as an op's `backend`, it runs exactly so, with no autotuning and no check."""

    backend: str
    fused: bool = True  # or else a block composes the small ops
    cudnn: bool = False  # attention is SDPA, with cuDNN first
    saves_gate_up: bool = False  # or else the MLP's backward pass computes them again
    tiles: tuple[tuple[str, Tile], ...] = ()  # for the kernels that leave their default

    def __str__(self) -> str:
        if self.cudnn or not self.fused:
            return CUDNN if self.cudnn else UNFUSED
        saved = ["gate and up saved"] if self.saves_gate_up else []
        return ", ".join([self.backend, *saved, *(f"{kernel} {tile}" for kernel, tile in self.tiles)])

    def handle(self) -> str:
        """Return a key of VARIANTS. A torch op's schema has no type for a Variant, so kernel ops take this."""
        VARIANTS[key := str(self)] = self
        return key


DEFAULT = Variant("triton")
VARIANTS = {"cpu": Variant("cpu"), "triton": DEFAULT}


class Measurement(NamedTuple):
    error: float = math.nan  # against the float64 reference
    seconds: float = math.inf  # forward and backward, for an op that has a choice
    rejection: str = ""
    fatal: bool = False  # to the process that ran it
    repeatable: bool = True  # or else it may have been the machine's fault, and is not cached
