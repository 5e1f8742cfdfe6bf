"""The launcher of each kernel, as cpu/launchers.py has them for the C++."""
# ruff: noqa: F401

from rffm_kernels.triton.attention import attention_backward, attention_forward, locate_tiles
from rffm_kernels.triton.attention_block import attention_block_backward, attention_block_forward, attention_block_kept
from rffm_kernels.triton.decoder import (
    add_rms_norm_backward,
    add_rms_norm_forward,
    qk_norm_rope_backward,
    qk_norm_rope_forward,
    swiglu_backward,
    swiglu_forward,
)
from rffm_kernels.triton.mlp_block import mlp_block_backward, mlp_block_forward, mlp_block_kept
from rffm_kernels.triton.prepare import dc_offset, prepare_patches
from rffm_kernels.triton.training import adamw_update, patch_errors_backward, patch_errors_forward, squared_norms
