"""What a receiver adds to a signal, taken out without a look at any later patch."""

import torch
from torch import Tensor

from rffm_kernels.backends import choose_backend
from rffm_kernels.ops.registration import expect, expect_rows
from rffm_kernels.reference import prepare as reference


def prepare_patches(patches: Tensor, lengths: Tensor, remove_carrier: bool, backend: str = "auto") -> Tensor:
    """Divide patch i by the RMS of patches 0 to i and, if asked, turn it back by their mean frequency.

    That is the angle of their autocorrelation at one sample; the phase runs on from patch to patch. `patches` is
    (B, N, 2P), zero past each window's `lengths`, and may be overwritten. The result is float32.
    """
    expect_rows("patches", patches, dimensions=3)
    expect("lengths", lengths, patches.shape[:1], patches.device, torch.int64)
    if patches.shape[2] % 2:
        raise ValueError(f"a patch holds pairs of I and Q, not {patches.shape[2]} elements")
    plain = patches.is_cpu and patches.dtype == torch.float32 and not patches.requires_grad
    if plain and not torch.compiler.is_compiling() and choose_backend(backend, patches.device).backend == "cpu":
        from rffm_kernels.cpu import prepare

        return prepare.prepare_patches(patches.contiguous(), lengths.contiguous(), remove_carrier)
    return reference.prepare_patches(patches, lengths, remove_carrier)
