"""Between padded sequences (B, L, D) and packed tokens (T, D)."""

from typing import NamedTuple

import torch
from torch import Tensor

from rffm_kernels.ops.registration import computed_once
from rffm_kernels.torch_internals import assert_async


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
