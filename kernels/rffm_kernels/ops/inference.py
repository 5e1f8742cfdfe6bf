"""From windows to a Qwen3 model's embeddings in one C++ call, for eager inference on a CPU.

On one window, the dispatch of the separate ops takes longer than their arithmetic. This is no torch op: no tracer,
compiler or derivative ever meets it, and those ops define what it computes.
"""

import functools

import torch
from torch import Tensor

from rffm_kernels.backends import backend_for
from rffm_kernels.ops.decoder import rope_tables
from rffm_kernels.ops.registration import launchers
from rffm_kernels.torch_internals import has_dispatch_mode, is_traced, is_transformed

LAYER = 11  # weights: those of `attention_block`, and then those of `mlp_block`


def is_cpp_inference(x: Tensor, backend: str) -> bool:
    """Whether x is float32 for the C++ back end, and nothing records, casts or watches what is computed from it."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or is_traced() or is_transformed():
        return False
    plain = type(x) is Tensor and x.is_cpu and x.dtype == torch.float32 and x.numel() > 0
    watched = has_dispatch_mode() or torch.is_autocast_enabled("cpu")
    return plain and not watched and backend_for(backend, x.device) == "cpu"


def embed(
    x: Tensor, weights: list[Tensor], patch_size: int, remove_carrier: bool, dc_blocks: int, eps: float
) -> Tensor | None:
    """Return the mean and standard deviation of the hidden states, (B, 2D), of windows x, (B, 1, 2, T).

    `weights` are the patch projection's weight and bias, the final norm's, and then each layer's. Unless all are
    contiguous float32 and the layers are of one size, it returns None. With `dc_blocks` of 0 the DC offset stays.
    """
    width, queries, keys, head_width, inner = (weights[i].shape[0] for i in (0, 4, 5, 7, 11))
    if not (queries and keys and head_width) or head_width % 2 or keys % head_width or queries % keys:
        return None
    layer = [(width,), (queries, width), (keys, width), (keys, width), (head_width,), (head_width,), (width, queries)]
    layer += [(width,), (inner, width), (inner, width), (width, inner)]
    depth = len(weights) // LAYER
    for weight, shape in zip(weights, [(width, 2 * patch_size), (width,), (width,), *layer * depth], strict=True):
        if not (weight.shape == shape and weight.dtype is torch.float32 and weight.is_cpu and weight.is_contiguous()):
            return None
    (windows, _, _, samples), heads = x.shape, [queries // head_width, keys // head_width, head_width]
    patches, embeddings = -(-samples // patch_size), x.new_empty(windows, 2 * width)
    sizes = [samples, patch_size, remove_carrier, dc_blocks, width, inner, depth], [windows, windows * patches, *heads]
    launchers("cpu").embed(x.contiguous(), weights, *_angles(patches, head_width), *sizes, eps, embeddings)
    return embeddings


@functools.lru_cache(8)
def _angles(length: int, head_width: int) -> tuple[Tensor, Tensor]:
    return rope_tables(torch.arange(length, device="cpu"), head_width)
