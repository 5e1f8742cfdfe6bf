"""Removal of what a receiver adds to a signal: gain, tuning and DC offset.

`patches` is (B, N, 2P), with I and Q interleaved, as floats or signed integers. `lengths` (B,) is each window's valid
samples; what lies past them has no effect.
"""

import torch
from torch import Tensor

from rffm_kernels.backends import variant_for
from rffm_kernels.ops.registration import expect, kernel, public
from rffm_kernels.reference import prepare as reference
from rffm_kernels.torch_internals import is_traced


@public(mutates=["mask"])
def prepare_patches(
    patches: Tensor,
    lengths: Tensor,
    remove_carrier: bool,
    remove_dc: bool = False,
    mask: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Return float32 patches, each normalized by the statistics of itself and the patches before it.

    Patch i loses the `dc_offset` of patches 0 to i if asked, and is divided by their RMS. With `remove_carrier` it is
    turned back by their mean frequency, the angle of their autocorrelation at one sample; the phase runs on from patch
    to patch. `mask`, a bool tensor of the patches' shape, is set to whether each element is valid.
    """
    variant = _variant("prepare_patches", patches, lengths, backend)
    if mask is not None:
        expect("mask", mask, patches.shape, patches.device, torch.bool)
    if variant == "reference":
        valid = reference.element_mask(patches, lengths)
        prepared = reference.prepare_patches(patches, lengths, remove_carrier, remove_dc)
    else:
        valid = patches.new_empty(0, dtype=torch.bool) if mask is None else mask.contiguous()
        prepared = _prepare_patches(patches, lengths, remove_carrier, remove_dc, valid, variant)
    if mask is not None and valid is not mask:
        mask.copy_(valid)
    return prepared


@public()
def dc_offset(patches: Tensor, lengths: Tensor, backend: str = "auto") -> Tensor:
    """Return each window's DC offset, (B, 2) float32: its mean, or zero where that is part of the signal.

    A mean is part of the signal if it does not stand out from the spread of the patches' own means, if the rest of the
    window is modulated about 0 Hz as OOK and AM are, or if there is no rest. Borderline means count in part.
    """
    variant = _variant("dc_offset", patches, lengths, backend)
    return reference.dc_offset(patches, lengths) if variant == "reference" else _dc_offset(patches, lengths, variant)


def _variant(op: str, patches: Tensor, lengths: Tensor, backend: str) -> str:
    """Check the arguments, and choose how to run. The kernels have no derivative, and take no float64."""
    if patches.dim() != 3 or 0 in patches.shape[1:] or patches.shape[2] % 2:
        raise ValueError(f"patches must have shape (B, N, 2P), with N and P at least 1, not {tuple(patches.shape)}")
    if patches.is_complex() or not patches.dtype.is_signed:
        raise ValueError(f"patches must be floating-point or signed integers, not {patches.dtype}")
    expect("lengths", lengths, patches.shape[:1], patches.device, torch.int64)
    if is_traced() or patches.dtype == torch.float64 or (patches.requires_grad and torch.is_grad_enabled()):
        return "reference"
    return variant_for(op, backend, patches.new_empty(0, dtype=torch.float32), patch_elements=patches.shape[2])


@kernel(lambda backend: backend.prepare_patches, mutates=["mask"])
def _prepare_patches(
    patches: Tensor, lengths: Tensor, remove_carrier: bool, remove_dc: bool, mask: Tensor, variant: str
) -> Tensor:
    return patches.new_empty(patches.shape, dtype=torch.float32)


@kernel(lambda backend: backend.dc_offset)
def _dc_offset(patches: Tensor, lengths: Tensor, variant: str) -> Tensor:
    return patches.new_empty(len(patches), 2, dtype=torch.float32)
