"""How tensors lie in memory: the valid tokens of a padded batch as packed rows, and many tensors in a flat buffer."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rffm_kernels.ops.registration import computed_once, opaque
from rffm_kernels.torch_internals import assert_async

ROW = 1024  # elements, in a flat buffer


class Packing(NamedTuple):
    """Where the valid tokens of a padded batch go. Rows past the last of them are padding."""

    mask: Tensor  # (B, L), True at valid tokens
    places: Tensor  # (T,): each row's place in the flattened batch; padding takes the places of invalid tokens
    offsets: Tensor  # (B + 1,) int32: where each sequence starts, and where the last one ends

    @classmethod
    def of(cls, mask: Tensor, bucket: int | None = None) -> "Packing":
        """Pack into `bucket` rows, by default one for every position. No shape depends on the mask's values."""
        places = torch.argsort((~mask).flatten().byte(), stable=True)[:bucket]
        offsets = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0)).int()
        assert_async(offsets[-1] <= places.shape[0], "the mask has more valid tokens than were counted")
        return cls(mask, places, computed_once(offsets))

    @property
    def max_length(self) -> int:
        return self.mask.shape[1]

    @property
    def positions(self) -> Tensor:
        """(T,): each row's index in its padded sequence."""
        return self.places % self.max_length

    def pack(self, padded: Tensor) -> Tensor:
        """(B, L, D) to (T, D), with zeros as padding."""
        return self._valid_only(padded.flatten(0, 1).index_select(0, self.places))

    def unpack(self, packed: Tensor) -> Tensor:
        """(T, D) to (B, L, D), with zeros at invalid positions."""
        padded = packed.new_zeros(self.mask.numel(), packed.shape[1])
        return padded.index_copy_(0, self.places, self._valid_only(packed)).unflatten(0, self.mask.shape)

    def _valid_only(self, packed: Tensor) -> Tensor:
        return torch.where(self.mask.flatten()[self.places, None], packed, 0)


class Layout:
    """Many tensors in one buffer, (rows, ROW), so that one launch serves all. Each is zero-padded to whole rows."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.shapes, self.dtype, self.device = [x.shape for x in tensors], tensors[0].dtype, tensors[0].device
        rows = [-(-x.numel() // ROW) for x in tensors]
        self.starts = [ROW * row for row in itertools.accumulate(rows, initial=0)]
        self.owners = torch.arange(len(rows)).repeat_interleave(torch.tensor(rows)).to(self.device)  # of each row

    def zeros(self) -> Tensor:
        return torch.zeros(len(self.owners), ROW, dtype=self.dtype, device=self.device)

    def views(self, buffer: Tensor) -> list[Tensor]:
        """Return each tensor's part of the buffer."""
        flat = buffer.view(-1)
        parts = (flat[start : start + shape.numel()] for start, shape in zip(self.starts, self.shapes, strict=False))
        return [independent(part).view(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def per_tensor(self, rows: Tensor) -> Tensor:
        """Sum a value of each row to one for each tensor."""
        return rows.new_zeros(len(self.shapes)).index_add_(0, self.owners, rows)

    def gather(self, tensors: Sequence[Tensor | None], buffer: Tensor) -> None:
        """Copy the tensors into the buffer, with zeros for None."""
        present = [(x, start) for x, start in zip(tensors, self.starts, strict=False) if x is not None]
        with torch.no_grad():
            _opaque_gather([x for x, _ in present], [start for _, start in present], buffer)


def independent(view: Tensor) -> Tensor:
    """Return the same memory under its own storage, so that it saves alone and the compiler sees no alias."""
    with torch.cuda.device_of(view):
        return torch.from_dlpack(view)


def _gather(tensors: list[Tensor], starts: list[int], buffer: Tensor) -> None:
    ends = [0, *(start + x.numel() for x, start in zip(tensors, starts, strict=True))]
    gaps = [start - end for start, end in zip([*starts, buffer.numel()], ends, strict=True)]
    zeros, pieces = {gap: buffer.new_zeros(gap) for gap in set(gaps)}, []
    for gap, tensor in itertools.zip_longest(gaps, tensors):
        pieces += [zeros[gap]] if gap else []
        pieces += [] if tensor is None else [tensor.flatten()]
    torch.cat(pieces or [zeros[0]], out=buffer.view(-1))


_opaque_gather = opaque(_gather, lambda *_: None, mutates=["buffer"])  # or the compiler makes a kernel of each copy
