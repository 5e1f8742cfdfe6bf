"""The launcher of each kernel, as cpu/launchers.py has them for the C++."""
# ruff: noqa: F401

from rffm_kernels.triton.adamw import adamw_update, squared_norms
from rffm_kernels.triton.attention import attention_backward, attention_forward, locate_tiles
from rffm_kernels.triton.attention_block import attention_block_backward, attention_block_forward, attention_block_kept
from rffm_kernels.triton.mlp_block import mlp_block_backward, mlp_block_forward, mlp_block_kept
from rffm_kernels.triton.norm import add_rms_norm_backward, add_rms_norm_forward
from rffm_kernels.triton.patch_mse import patch_errors_backward, patch_errors_forward
from rffm_kernels.triton.prepare import dc_offset, prepare_patches
from rffm_kernels.triton.rope import qk_norm_rope_backward, qk_norm_rope_forward
from rffm_kernels.triton.swiglu import swiglu_backward, swiglu_forward
