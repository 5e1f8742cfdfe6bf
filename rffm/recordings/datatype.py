"""SigMF's names for the ways that a sample is stored."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rffm.errors import RecordingError

T = TypeVar("T")
GIVEN = "given"
REAL = "rffm needs complex I/Q samples. Record I/Q, or leave the file out"
_ALIASES = {"fc32": "cf32", "complex64": "cf32", "fc64": "cf64", "complex128": "cf64", "uc8": "cu8"}


class Datatype(NamedTuple):
    name: str
    component: np.dtype  # of I, and of Q

    @classmethod
    def parse(cls, name: str) -> "Datatype":
        """Parse SigMF's name, in which the byte order defaults to little-endian, or a recorder's, such as `sc16`."""
        plain = name.strip().lower()
        plain = re.sub(r"^(cs|sc)", "ci", _ALIASES.get(plain, plain))
        if not (match := re.fullmatch(r"([cr])([iu]8|[iuf]16|[iuf]32|f64)(?:_?([lb])e)?", plain)):
            raise RecordingError(f"{name!r:.40} is no SigMF datatype. Give one, such as cu8, ci8, ci16_le or cf32_le")
        kind, number, order = match.groups()
        if kind == "r":
            raise RecordingError(f"the datatype {name} is real-valued, and {REAL}")
        return cls.of(np.dtype(f"{'>' if order == 'b' else '<'}{number[0]}{int(number[1:]) // 8}"))

    @classmethod
    def of(cls, component: np.dtype) -> "Datatype":
        order = {"<": "_le", ">": "_be", "|": ""}[component.str[0]]
        return cls(f"c{component.kind}{8 * component.itemsize}{order}", np.dtype(component.str))

    @property
    def sample_bytes(self) -> int:
        return 2 * self.component.itemsize

    def count(self, size: int, channels: int = 1) -> int:
        """Return how many samples of each channel `size` bytes hold."""
        if size <= 0:
            raise RecordingError("it holds no samples. Copy it again, or leave it out")
        if size % (channels * self.sample_bytes):
            each = f" in each of {channels} channels" * (channels > 1)
            raise RecordingError(
                f"its {size:,} bytes are no whole number of {self.name} samples{each}: it is cut short, or of another "
                "dtype. Copy it again, trim the last part of a sample, or give the right datatype"
            )
        return size // (channels * self.sample_bytes)

    def decode(self, stored: np.ndarray) -> np.ndarray:
        """Return (count, 2) components as a new complex64 array. Integers fill [-1, 1), as in the sigmf library."""
        with np.errstate(over="ignore", invalid="ignore"):  # what does not fit is infinite, which the reader reports
            values = stored.astype(np.float32, order="C")
        if self.component.kind != "f":
            values *= 2.0 ** (1 - 8 * self.component.itemsize)
        if self.component.kind == "u":
            values -= 1
        return values.reshape(-1).view(np.complex64)


@dataclass(frozen=True)
class Given:
    """What a search gives each reader: the user's datatype, and a cache. `finding.py` decides what it replaces."""

    datatype: Datatype | None = None
    replaces_declared: bool = False  # an extension, or SigMF metadata
    replaces_header: bool = False  # a container's own
    _cache: dict[object, Any] = field(default_factory=dict)

    def once(self, read: Callable[[Path], T], path: Path) -> T:
        """Return `read(path)`, which the files of a folder may all need."""
        if (read, path) not in self._cache:
            self._cache[read, path] = read(path)
        return self._cache[read, path]

    def choose(self, stated: Datatype | str | None, origin: str, header: bool = False) -> tuple[Datatype, str]:
        """Return the datatype to read with and its origin, for a file that states `stated`."""
        if self.datatype and (stated is None or (self.replaces_header if header else self.replaces_declared)):
            return self.datatype, GIVEN
        if stated is None:
            raise RecordingError(
                f"its {origin} does not say how the samples are stored. Give the datatype (--datatype, or "
                "data.datatype): cu8 for rtl_sdr, ci8 for HackRF, ci16_le for USRP, cf32_le for GNU Radio"
            )
        return Datatype.parse(stated) if isinstance(stated, str) else stated, origin
