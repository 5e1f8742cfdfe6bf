"""Raw samples to the patches that a model sees."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from rffm.batch import PREFIX_LENGTH, PatchBatch
from rffm.errors import RffmError
from rffm_kernels import prepare_patches


def prepare_batch(
    samples: Tensor | ArrayLike,
    patch_size: int,
    lengths: Tensor | ArrayLike | None = None,
    metadata: Tensor | ArrayLike | None = None,
    remove_carrier: bool = True,
    backend: str = "auto",
) -> PatchBatch:
    """Cut complex windows (B, S) into patches, and take from patch i the RMS and the mean frequency of patches 0 to i.

    So the receiver's gain and tuning do not matter, and no patch learns anything of a later sample. `lengths` (B,) is
    each window's valid samples. `metadata` (B, 3) is sample rate, center frequency and bandwidth: Hz, None or NaN.
    """
    samples = samples if isinstance(samples, Tensor) else torch.from_numpy(np.require(samples, requirements=["C", "W"]))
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
    elements = F.pad(torch.view_as_real(samples.resolve_conj()).flatten(1), (0, 2 * (-size % patch_size)))
    return scaled_batch(elements, patch_size, counts, hertz, remove_carrier, backend)


def scaled_batch(
    elements: Tensor, patch_size: int, lengths: np.ndarray, hertz: np.ndarray, remove_carrier: bool, backend: str
) -> PatchBatch:
    """The same for whole patches of interleaved I and Q, (B, 2S), which it overwrites. It never waits for a GPU."""
    device, patches = elements.device, elements.unflatten(1, (-1, 2 * patch_size))
    counts, mask = _to(lengths.astype(np.int64), device), torch.ones_like(patches, dtype=torch.bool)
    if (lengths < elements.shape[1] // 2).any():
        torch.lt(torch.arange(elements.shape[1], device=device), 2 * counts[:, None], out=mask.flatten(1))
        patches.masked_fill_(~mask, 0)
    known = ~np.isnan(hertz)
    tokens = (known.sum(1) + -(-lengths.astype(np.int64) // patch_size)).tolist()
    scaled = prepare_patches(patches, counts, remove_carrier, backend)
    return PatchBatch(_to(hertz, device), _to(known, device), scaled, mask, tokens, lengths.tolist())


def _on_host(values: Tensor | ArrayLike) -> np.ndarray:
    return np.asarray(values.cpu() if isinstance(values, Tensor) else values)


def _to(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values).to(device, non_blocking=True)
