"""The tile sizes of the matrix kernels. The first of each is the default, and tuning times the others."""

from typing import NamedTuple

import torch


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int  # of one step of the inner loop; attention takes a whole head
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"ROWS": self.rows, "COLUMNS": self.columns, "num_warps": self.warps, "num_stages": self.stages}


# A default leaves the registers and shared memory for a second program on the multiprocessor, so that one's epilogue
# hides behind the other's products.
_LIGHT_EPILOGUE = Tile(128, 128, 64, 8, 3), Tile(64, 128, 64, 4, 3), Tile(128, 256, 64, 8, 3)
_HEAVY_EPILOGUE = Tile(64, 128, 64, 4, 3), Tile(128, 128, 64, 8, 3), Tile(64, 128, 32, 4, 4)
CANDIDATES = {
    "attention_forward": (Tile(64, 64, 0, 4, 2), Tile(128, 64, 0, 8, 2), Tile(64, 32, 0, 4, 3)),
    "attention_backward_q": (Tile(64, 64, 0, 4, 2), Tile(128, 32, 0, 8, 2), Tile(64, 32, 0, 4, 3)),
    "attention_backward_kv": (Tile(32, 64, 0, 4, 2), Tile(64, 64, 0, 4, 2), Tile(32, 128, 0, 8, 3)),
    "project_qkv": _HEAVY_EPILOGUE,
    "project_swiglu": _LIGHT_EPILOGUE,
    "project_swiglu_backward": _HEAVY_EPILOGUE,
    "project_residual": _LIGHT_EPILOGUE,
    "project_norm_backward": _HEAVY_EPILOGUE,
}
# At head width 128, the accumulators take twice the registers.
_WIDE_HEADS = {
    "attention_forward": (Tile(64, 32, 0, 4, 3), Tile(128, 64, 0, 8, 2), Tile(64, 64, 0, 4, 2)),
    "attention_backward_q": (Tile(64, 32, 0, 4, 2), Tile(128, 32, 0, 8, 2), Tile(64, 32, 0, 4, 3)),
    "attention_backward_kv": (Tile(16, 128, 0, 8, 3), Tile(32, 64, 0, 8, 2), Tile(16, 128, 0, 8, 2)),
}

_ATTENTION = tuple(kernel for kernel in CANDIDATES if kernel.startswith("attention"))
KERNELS = {
    "causal_attention": _ATTENTION,
    "attention_block": (*_ATTENTION, "project_qkv", "project_residual", "project_norm_backward"),
    "mlp_block": ("project_swiglu", "project_swiglu_backward", "project_residual", "project_norm_backward"),
}


def tile_for(kernel: str, pins: str, dtype: torch.dtype, head_width: int = 0) -> Tile:
    """`pins` names candidates other than the first, as in "project_qkv=1,project_residual=2"."""
    if dtype == torch.float32:  # no tensor cores, so the operands of a product sit in registers too
        return Tile(16 if head_width > 64 else 32, 32, 0, 8, 1) if kernel in _ATTENTION else Tile(32, 128, 32, 8, 2)
    index = int(dict(pin.partition("=")[::2] for pin in pins.split(",")).get(kernel, 0))
    return (_WIDE_HEADS if head_width > 64 else CANDIDATES)[kernel][index]
