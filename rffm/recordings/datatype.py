"""SigMF's names for the ways that a sample is stored."""

import re
from typing import NamedTuple

import numpy as np

from rffm.errors import RecordingError


class Datatype(NamedTuple):
    name: str
    component: np.dtype  # of I, and of Q

    @classmethod
    def parse(cls, name: str) -> "Datatype":
        match = re.fullmatch(r"([cr])(?:([iu]8)(?:_[lb]e)?|(f32|f64|[iu]16|[iu]32)_([lb])e)", name)
        if not match:
            raise RecordingError(f"{name!r:.40} is no SigMF datatype; those are such as cu8, ci8, ci16_le and cf32_le")
        kind, narrow, wide, order = match.groups()
        if kind == "r":
            raise RecordingError(f"the datatype {name} is real-valued, and rffm needs complex I/Q samples")
        number = narrow or wide
        return cls(name, np.dtype(f"{'>' if order == 'b' else '<'}{number[0]}{int(number[1:]) // 8}"))

    @property
    def sample_bytes(self) -> int:
        return 2 * self.component.itemsize

    def decode(self, stored: np.ndarray) -> np.ndarray:
        """Bytes to a new complex64 array. Integers fill [-1, 1), as in the sigmf library."""
        with np.errstate(over="ignore", invalid="ignore"):  # what does not fit is infinite, which the reader reports
            values = stored.view(self.component).astype(np.float32)
        if self.component.kind != "f":
            values *= 2.0 ** (1 - 8 * self.component.itemsize)
        if self.component.kind == "u":
            values -= 1
        return values.view(np.complex64)
