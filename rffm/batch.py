"""What a step takes: I/Q patches with their masks, prepared from raw samples, or raw windows with their targets."""

import copy
import math
import operator
from collections.abc import Callable
from dataclasses import InitVar, dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from rffm.config.schema import METADATA_FIELDS
from rffm.errors import RffmError
from rffm.transfers import upload
from rffm_kernels import prepare_patches
from rffm_kernels.torch_internals import version_of

PREFIX_LENGTH = len(METADATA_FIELDS)
BUCKETS = 8  # of token counts: compiled code has a graph for each
TENSORS = ("metadata", "metadata_mask", "patches", "element_mask")


@dataclass(eq=False)
class PatchBatch:
    """A masked value has no effect on anything, even if it is NaN. Holes may stand anywhere.

    A batch counts its valid tokens when it is built, so that a step never waits for the device to learn their number.
    It counts again after an edit to a mask, except one made in inference mode or through NumPy: build a new batch then.
    """

    metadata: Tensor  # (B, 3) float, in Hz: sample rate, center frequency, bandwidth
    metadata_mask: Tensor  # (B, 3) bool, True where known
    patches: Tensor  # (B, N, 2P) float: I0, Q0, I1, Q1, ...
    element_mask: Tensor  # (B, N, 2P) bool, True where valid
    # From a builder that knows them on the host: each example's valid tokens, and its valid samples.
    tokens: InitVar[list[int] | None] = None
    samples: InitVar[list[int] | None] = None

    def __post_init__(self, tokens: list[int] | None, samples: list[int] | None) -> None:
        self._check()
        self._record(tokens or self.token_mask.sum(1).tolist(), samples)

    def __len__(self) -> int:
        return self.patches.shape[0]

    @property
    def valid_tokens(self) -> int:
        self._count()
        return sum(self._lengths)

    @property
    def valid_samples(self) -> int:
        self._count()
        return int(self.element_mask.count_nonzero()) // 2 if self._samples is None else sum(self._samples)

    @property
    def capacity(self) -> int:
        """The rows to pack into: the valid tokens, which compiled code rounds up to a bucket."""
        return self._capacity if torch.compiler.is_compiling() else self.valid_tokens

    @property
    def patch_mask(self) -> Tensor:
        """(B, N): a patch is valid where any of its elements is."""
        return self.element_mask.any(-1)

    @property
    def token_mask(self) -> Tensor:
        """(B, 3 + N), aligned to the model's sequence."""
        return torch.cat([self.metadata_mask, self.patch_mask], dim=1)

    @property
    def valid_metadata(self) -> Tensor:
        return torch.where(self.metadata_mask, self.metadata, 0)

    @property
    def valid_patches(self) -> Tensor:
        return torch.where(self.element_mask, self.patches, 0)

    @property
    def inputs(self) -> dict[str, Tensor]:
        """What a step checks to be finite."""
        return {"metadata": self.valid_metadata, "patches": self.valid_patches}

    def to(self, device: torch.device | str) -> "PatchBatch":
        return self._derive(slice(None), lambda tensor: upload(tensor, torch.device(device)))

    def split(self, max_tokens: int | None, group: int = 1) -> list["PatchBatch"]:
        """Return micro-batches of at most `max_tokens` positions, in whole groups of rows."""
        parts = micro_batches(len(self), PREFIX_LENGTH + self.patches.shape[1], max_tokens, group)
        return [self._derive(rows, operator.itemgetter(rows)) for rows in parts] if len(parts) > 1 else [self]

    def _derive(self, rows: slice, convert: Callable[[Tensor], Tensor]) -> "PatchBatch":
        """Return some of the examples, without counting them again."""
        self._count()
        derived = copy.copy(self)
        for name in TENSORS:
            setattr(derived, name, convert(getattr(self, name)))
        derived._record(self._lengths[rows], self._samples and self._samples[rows])
        return derived

    def _count(self) -> None:
        if self._counted != self._masks():
            self._record(self.token_mask.sum(1).tolist())

    def _record(self, lengths: list[int], samples: list[int] | None = None) -> None:
        positions = len(lengths) * (PREFIX_LENGTH + self.patches.shape[1])
        stride = math.ceil(positions / BUCKETS)
        self._lengths, self._samples, self._counted = lengths, samples, self._masks()
        self._capacity = min(positions, max(1, math.ceil(sum(lengths) / stride)) * stride)

    def _masks(self) -> list[tuple[int, int]]:
        """Return a value that changes when a mask is replaced or edited in place."""
        return [(id(x), version_of(x)) for x in (self.metadata_mask, self.element_mask)]

    def _check(self) -> None:
        for name in TENSORS:
            if not isinstance(getattr(self, name), Tensor):
                raise RffmError(f"{name} must be a tensor, not {type(getattr(self, name)).__name__}")
        shape = tuple(self.patches.shape)
        if len(shape) != 3 or not shape[0] or not shape[2] or shape[2] % 2:
            raise RffmError(f"patches must have shape (B, N, 2P), with B and P at least 1, not {shape}")
        for name in TENSORS:
            tensor, is_mask = getattr(self, name), name.endswith("mask")
            expected = (shape[0], PREFIX_LENGTH) if name.startswith("metadata") else shape
            if tensor.shape != expected:
                raise RffmError(f"{name} must have shape {expected}, not {tuple(tensor.shape)}")
            if tensor.dtype != torch.bool if is_mask else not tensor.is_floating_point():
                raise RffmError(f"{name} must be {'bool' if is_mask else 'real floating-point'}, not {tensor.dtype}")
            if tensor.device != self.patches.device:
                raise RffmError(f"{name} is on {tensor.device}, and patches is on {self.patches.device}")


@dataclass(eq=False)
class LabelledBatch:
    """Raw windows, and what a network should make of each."""

    x: Tensor  # (B, 1, 2, T) float32
    targets: Tensor  # (B, ...)
    seeds: Tensor  # (B,) int64, for augmentation
    positions: int  # what one window counts for in a micro-batch

    def __len__(self) -> int:
        return self.x.shape[0]

    @property
    def valid_samples(self) -> int:
        return len(self) * self.x.shape[-1]

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {"windows": self.x, "targets": self.targets}

    def to(self, device: torch.device | str) -> "LabelledBatch":
        return self._derive(lambda tensor: upload(tensor, torch.device(device)))

    def split(self, max_tokens: int | None, group: int = 1) -> list["LabelledBatch"]:
        parts = micro_batches(len(self), self.positions, max_tokens, group)
        return [self._derive(operator.itemgetter(rows)) for rows in parts]

    def _derive(self, convert: Callable[[Tensor], Tensor]) -> "LabelledBatch":
        return replace(self, x=convert(self.x), targets=convert(self.targets), seeds=convert(self.seeds))


Batch = PatchBatch | LabelledBatch


def micro_batches(rows: int, positions: int, max_tokens: int | None, group: int = 1) -> list[slice]:
    """Return parts of at most `max_tokens` positions, or of one group of rows where that is longer.

    Each size compiles a graph of its own, so the parts are equal unless that would take twice as many of them.
    """
    groups = math.ceil(rows / group)
    fewest = math.ceil(groups / max(1, max_tokens // (group * positions))) if max_tokens else 1
    size = group * math.ceil(groups / next((n for n in range(fewest, 2 * fewest) if groups % n == 0), fewest))
    return [slice(first, first + size) for first in range(0, rows, size)]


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
    """Prepare whole patches of I and Q, (B, S, 2), as floats or signed integers: on a GPU, in one launch."""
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
