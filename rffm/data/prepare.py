"""Raw samples to the patches that a model sees."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from rffm.batch import PREFIX_LENGTH, PatchBatch
from rffm.errors import RffmError
from rffm.transfers import upload
from rffm_kernels import prepare_patches


def prepare_batch(
    samples: Tensor | ArrayLike,
    patch_size: int,
    lengths: Tensor | ArrayLike | None = None,
    metadata: Tensor | ArrayLike | None = None,
    remove_carrier: bool = True,
    backend: str = "auto",
    remove_dc: bool = False,
) -> PatchBatch:
    """Cut complex windows (B, S) into patches, and normalize patch i by the statistics of patches 0 to i.

    So the receiver's gain and tuning do not matter, nor with `remove_dc` its DC offset, and no patch learns anything of
    a later sample. `lengths` (B,) is each window's valid samples. `metadata` (B, 3) is sample rate, center frequency
    and bandwidth: Hz, None or NaN.
    """
    samples = as_tensor(samples)
    if patch_size < 1:
        raise RffmError(f"patch_size must be at least 1, not {patch_size}")
    if samples.dim() != 2 or not samples.is_complex():
        raise RffmError(f"samples must be complex, of shape (B, S), not {samples.dtype} of {tuple(samples.shape)}")
    windows, size = samples.shape
    counts = np.full(windows, size) if lengths is None else _on_host(lengths)
    if counts.shape != (windows,) or counts.dtype.kind not in "iu" or ((counts < 0) | (counts > size)).any():
        raise RffmError(f"lengths must give each of the {windows} windows a whole number from 0 to {size}")
    hertz = np.full((windows, PREFIX_LENGTH), np.nan) if metadata is None else _on_host(metadata).astype(np.float64)
    if hertz.shape != (windows, PREFIX_LENGTH):
        raise RffmError(f"metadata must have shape {(windows, PREFIX_LENGTH)}, not {hertz.shape}")
    pairs = F.pad(torch.view_as_real(samples.resolve_conj()), (0, 0, 0, -size % patch_size))
    return scaled_batch(pairs, patch_size, counts, hertz, remove_carrier, remove_dc, backend)


def scaled_batch(
    pairs: Tensor,
    patch_size: int,
    lengths: np.ndarray,
    hertz: np.ndarray,
    remove_carrier: bool,
    remove_dc: bool,
    backend: str,
) -> PatchBatch:
    """Do the same for whole patches of I and Q, (B, S, 2), as floats or signed integers: on a GPU, in one launch."""
    patches = pairs.flatten(1).unflatten(1, (-1, 2 * patch_size))
    lengths, known = lengths.astype(np.int64), ~np.isnan(hertz)
    counts, *metadata = (upload(torch.from_numpy(x), pairs.device) for x in (lengths, hertz, known))
    mask = patches.new_empty(patches.shape, dtype=torch.bool)
    scaled = prepare_patches(patches, counts, remove_carrier, remove_dc, mask, backend)
    tokens = known.sum(1) + -(-lengths // patch_size)
    return PatchBatch(metadata[0], metadata[1], scaled, mask, tokens.tolist(), lengths.tolist())


def as_tensor(samples: Tensor | ArrayLike) -> Tensor:
    return samples if isinstance(samples, Tensor) else torch.from_numpy(np.require(samples, requirements=["C", "W"]))


def _on_host(values: Tensor | ArrayLike) -> np.ndarray:
    return np.asarray(values.cpu() if isinstance(values, Tensor) else values)
