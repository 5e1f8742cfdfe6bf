"""The ops of a Qwen3 training step, on eager PyTorch, Triton and C++, and those of the classifiers, on C++."""

from rffm_kernels.backends import BackendError, choose_backend
from rffm_kernels.layouts import Layout, Packing
from rffm_kernels.ops.attention import causal_attention, locate_tiles
from rffm_kernels.ops.blocks import Stream, attention_block, mlp_block
from rffm_kernels.ops.classifier import convolve, gru, relu_norm
from rffm_kernels.ops.decoder import add_rms_norm, project, qk_norm_rope, rope_tables, swiglu
from rffm_kernels.ops.prepare import dc_offset, prepare_patches
from rffm_kernels.ops.training import adamw, patch_mse, squared_norms

__all__ = [
    "BackendError",
    "Layout",
    "Packing",
    "Stream",
    "adamw",
    "add_rms_norm",
    "attention_block",
    "causal_attention",
    "choose_backend",
    "convolve",
    "dc_offset",
    "gru",
    "locate_tiles",
    "mlp_block",
    "patch_mse",
    "prepare_patches",
    "project",
    "qk_norm_rope",
    "relu_norm",
    "rope_tables",
    "squared_norms",
    "swiglu",
]
