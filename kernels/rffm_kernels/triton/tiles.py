"""The tile configs of the GEMM and attention kernels. The first of each is the default; autotuning times the rest."""

import torch

from rffm_kernels.variants import Tile, Variant

# A default leaves the registers and shared memory for a second program on the SM, so that one's epilogue hides behind
# the other's main loop.
_LIGHT_EPILOGUE = Tile(128, 128, 64, 8, 3), Tile(64, 128, 64, 4, 3), Tile(256, 128, 64, 16, 3)
_HEAVY_EPILOGUE = Tile(64, 128, 64, 4, 3), Tile(128, 128, 64, 8, 3), Tile(64, 128, 32, 4, 4)  # 256 x 128 would spill
_PERSISTENT = Tile(128, 128, 64, 8, 4, persistent=1), Tile(64, 128, 64, 4, 3, persistent=2)
_GEMMS = {
    "project_qkv": (*_HEAVY_EPILOGUE, *_PERSISTENT),
    "project_swiglu": (
        *_LIGHT_EPILOGUE,
        Tile(128, 256, 64, 8, 3),
        Tile(128, 256, 64, 8, 3, persistent=1),
        Tile(128, 128, 64, 8, 3, persistent=2),
    ),
    "project_swiglu_backward": (*_HEAVY_EPILOGUE, *_PERSISTENT),
    "project_residual": (
        *_LIGHT_EPILOGUE,
        Tile(128, 256, 32, 8, 4),
        *_PERSISTENT,
        Tile(256, 128, 64, 16, 3, persistent=1),
    ),
    "project_norm_backward": (*_HEAVY_EPILOGUE, Tile(128, 128, 64, 16, 4, persistent=1)),
}
_ATTENTION = {
    "attention_forward": (Tile(64, 64, 0, 4, 2), Tile(128, 64, 0, 8, 2), Tile(64, 32, 0, 4, 3)),
    "attention_backward_q": (Tile(64, 64, 0, 4, 2), Tile(128, 32, 0, 8, 2), Tile(64, 32, 0, 4, 3)),
    "attention_backward_kv": (Tile(32, 64, 0, 4, 2), Tile(64, 64, 0, 4, 2), Tile(32, 128, 0, 8, 3)),
}
# At head width 128, the accumulators take twice the registers.
_WIDE_HEADS = {
    "attention_forward": (Tile(64, 32, 0, 4, 3), Tile(128, 64, 0, 8, 2), Tile(64, 64, 0, 4, 2)),
    "attention_backward_q": (Tile(64, 32, 0, 4, 2), Tile(128, 16, 0, 8, 3), Tile(64, 32, 0, 4, 3)),
    "attention_backward_kv": (Tile(16, 128, 0, 8, 3), Tile(32, 64, 0, 8, 2), Tile(16, 128, 0, 8, 2)),
}
KERNELS = {
    "causal_attention": tuple(_ATTENTION),
    "attention_block": (*_ATTENTION, "project_qkv", "project_residual", "project_norm_backward"),
    "mlp_block": ("project_swiglu", "project_swiglu_backward", "project_residual", "project_norm_backward"),
}


def candidates(kernel: str, dtype: torch.dtype, head_width: int = 0) -> tuple[Tile, ...]:
    if dtype == torch.float32:  # no tensor cores, so the operands of a dot sit in registers too
        return (Tile(32, 128, 32, 8, 2) if kernel in _GEMMS else Tile(16 if head_width > 64 else 32, 32, 0, 8, 1),)
    return _GEMMS.get(kernel) or (_WIDE_HEADS if head_width > 64 else _ATTENTION)[kernel]


def tile_for(kernel: str, variant: Variant, dtype: torch.dtype, head_width: int = 0) -> Tile:
    return dict(variant.tiles).get(kernel) or candidates(kernel, dtype, head_width)[0]
