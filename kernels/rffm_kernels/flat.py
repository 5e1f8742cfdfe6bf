"""Many tensors in one buffer, so that one launch serves them all."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from rffm_kernels.ops.registration import opaque

ROW = 1024


class Layout:
    """A buffer is (rows, ROW). Each tensor takes whole rows, and zeros fill out its last."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.shapes, self.dtype, self.device = [x.shape for x in tensors], tensors[0].dtype, tensors[0].device
        rows = [-(-x.numel() // ROW) for x in tensors]
        self.starts = [ROW * row for row in itertools.accumulate(rows, initial=0)]
        self.owners = torch.arange(len(rows)).repeat_interleave(torch.tensor(rows)).to(self.device)  # of each row

    def zeros(self) -> Tensor:
        return torch.zeros(len(self.owners), ROW, dtype=self.dtype, device=self.device)

    def views(self, buffer: Tensor) -> list[Tensor]:
        """Each tensor's part of the buffer."""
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
    """The same memory under a storage of its own: saving or copying it takes only its part, and the compiler and
    safetensors see no alias."""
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
