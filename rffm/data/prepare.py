"""Raw samples to the patches that a model sees."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from rffm.batch import PREFIX_LENGTH, PatchBatch
from rffm.errors import RffmError


def prepare_batch(
    samples: Tensor | ArrayLike,
    patch_size: int,
    lengths: Tensor | ArrayLike | None = None,
    metadata: Tensor | ArrayLike | None = None,
) -> PatchBatch:
    """Cut complex windows (B, S) into patches, and divide patch i by the RMS of patches 0 to i.

    So the receiver's gain does not matter, and no patch learns anything of a later sample. `lengths` (B,) gives each
    window's valid samples. `metadata` (B, 3) is sample rate, center frequency and bandwidth: Hz, or else None or NaN.
    """
    samples = samples if isinstance(samples, Tensor) else torch.from_numpy(np.require(samples, requirements=["C", "W"]))
    if patch_size < 1:
        raise RffmError(f"patch_size must be at least 1, not {patch_size}")
    if samples.dim() != 2 or not samples.is_complex():
        raise RffmError(f"samples must be complex, of shape (B, S), not {samples.dtype} of {tuple(samples.shape)}")
    (windows, size), device = samples.shape, samples.device
    lengths = torch.as_tensor([size] * windows if lengths is None else lengths, device=device)
    if lengths.shape != (windows,) or ((lengths < 0) | (lengths > size)).any():
        raise RffmError(f"lengths must give each of the {windows} windows a length from 0 to {size}")
    if not isinstance(metadata, Tensor):  # NumPy reads None as NaN
        metadata = np.array([[None] * PREFIX_LENGTH] * windows if metadata is None else metadata, np.float64)
    hertz = torch.as_tensor(metadata, dtype=torch.float64, device=device)

    elements = F.pad(torch.view_as_real(samples.resolve_conj()).flatten(1), (0, 2 * (-size % patch_size)))
    mask = torch.arange(elements.shape[1], device=device) < 2 * lengths[:, None]
    patches, mask = (x.unflatten(1, (-1, 2 * patch_size)) for x in (torch.where(mask, elements, 0), mask))
    # In float64, where the square of any float32 neither overflows nor vanishes.
    patches = patches.double()
    energy = torch.linalg.vecdot(patches, patches).cumsum(1)
    seen = torch.minimum(patch_size * torch.arange(1, patches.shape[1] + 1, device=device), lengths[:, None])
    gain = torch.where(energy == 0, 0, (seen / energy).sqrt())
    return PatchBatch(hertz, ~hertz.isnan(), (patches * gain[..., None]).float(), mask)
