"""Examples of the classifier toolkit, prepared as pretraining's windows are."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rffm_kernels import prepare_patches


def patches_of(x: Tensor, patch_size: int, remove_carrier: bool) -> Tensor:
    """(B, 1, 2, T) to (B, N, 2P), with zeros to fill out the last patch."""
    samples = x.shape[-1]
    padded = F.pad(x[:, 0], (0, -samples % patch_size))
    patches = torch.stack(padded.unbind(1), -1).reshape(x.shape[0], padded.shape[-1] // patch_size, 2 * patch_size)
    return prepare_patches(patches, x.new_full(x.shape[:1], samples, dtype=torch.int64), remove_carrier)


class Preparation(nn.Module):
    """For a network that sees a whole example at once: its power becomes 1 and, if asked, its mean frequency 0."""

    def __init__(self, remove_carrier: bool) -> None:
        super().__init__()
        self.remove_carrier = remove_carrier

    def forward(self, x: Tensor) -> Tensor:
        whole = patches_of(x, x.shape[-1], self.remove_carrier)
        return whole.unflatten(-1, (-1, 2)).transpose(2, 3).contiguous().to(x.dtype)
