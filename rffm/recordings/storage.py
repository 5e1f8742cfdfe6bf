"""Where samples lie. A storage only describes that, so a corpus holds no file open until it is read."""

import functools
import itertools
import math
import mmap
import os
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from rffm.errors import RecordingError
from rffm.recordings import limits

BLOCK_BYTES = 1 << 24
T = TypeVar("T")
Piece = tuple[int, int, int]  # the first sample to read, and the rows of an array from which and up to which it goes
SHORTEST_ROW = 64  # without labels, shorter rows are as likely one sample of many channels


class Storage(Protocol):
    def read_into(self, out: np.ndarray, start: int) -> None:
        """Fill a contiguous (count, 2) array of the stored dtype with I and Q. The span is within bounds."""


@functools.lru_cache(maxsize=limits.OPEN_FILES)
def opened(open_: Callable[[], T]) -> T:
    """Return `open_()`, and keep it for the next call: a file, a memory map or an HDF5 dataset."""
    return open_()


class _Descriptor(int):
    """Closed with its last reference, so one thread may read while another evicts it from the cache."""

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self)


class Scratch:
    """A temporary file for samples that cannot be mapped where they are. It lasts as long as this object."""

    def __init__(self, blocks: Iterable[bytes | memoryview]) -> None:
        try:
            with tempfile.NamedTemporaryFile(prefix="rffm-", delete=False) as file:
                self.name = file.name
                weakref.finalize(self, _remove, Path(file.name), os.getpid())
                for block in blocks:
                    file.write(block)
        except OSError as error:
            if error.errno is None:  # a decompressor's, about its input
                raise
            raise RecordingError(
                f"it cannot be expanded into {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room"
            ) from error

    def __fspath__(self) -> str:
        return self.name

    @classmethod
    def holding(cls, arrays: Iterable[np.ndarray], component: np.dtype) -> "Mapped":
        """Return a storage of contiguous arrays of I and Q, end to end."""
        scratch = cls(array.data for array in arrays)
        return Mapped(scratch, component, [(0, Path(scratch).stat().st_size // (2 * component.itemsize))])


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker shares the file, and may end first
        path.unlink(missing_ok=True)


class Extent(NamedTuple):
    """Bytes of a file: all of it, or a member of an archive."""

    file: os.PathLike[str]
    offset: int
    size: int

    def head(self, limit: int) -> bytes:
        with open(self.file, "rb") as file:  # noqa: PTH123  (a search would make several Paths for each file)
            file.seek(self.offset)
            return file.read(min(limit, self.size))


@dataclass(frozen=True, eq=False)
class Mapped:
    """Runs of samples in a file, with other bytes between them."""

    file: os.PathLike[str]
    component: np.dtype
    runs: Sequence[tuple[int, int]]  # each one's byte offset, and its number of samples
    channels: int = 1  # interleaved; the offsets are those of the one to read

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(count for _, count in self.runs)]

    def _open(self) -> int:
        return _Descriptor(os.open(self.file, os.O_RDONLY))

    def map(self) -> np.ndarray:
        """Return a memory map of the first run."""
        (offset, count), size = self.runs[0], self.component.itemsize
        with Path(self.file).open("rb") as file:
            buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray((count, 2), self.component, buffer, offset, (2 * size * self.channels, size))

    def read_pieces(self, out: np.ndarray, pieces: Iterable[Piece]) -> bool:
        """Try the plain case, in which a piece costs one system call and little else. Return whether all were read."""
        if len(self.runs) > 1 or self.channels > 1:
            return False
        (offset, count), size, view = self.runs[0], 2 * out.itemsize, out.view(np.uint8).data.cast("B")
        try:
            descriptor = opened(self._open)
            for start, low, high in pieces:
                read = os.preadv(descriptor, [view[low * size : high * size]], offset + start * size)
                if read < (high - low) * size or not 0 <= start <= count - high + low:
                    return False
        except OSError:
            return False
        return True

    def read_into(self, out: np.ndarray, start: int) -> None:
        # Not through a map, which takes address space, reads far ahead, and ends the process if its file shrinks.
        descriptor, starts, stride = opened(self._open), self._starts, 2 * out.itemsize * self.channels
        while len(out):
            run = bisect_right(starts, start) - 1
            count = min(len(out), starts[run + 1] - start, BLOCK_BYTES // stride)
            block = out[:count] if self.channels == 1 else np.empty(((count - 1) * self.channels + 1, 2), out.dtype)
            if os.preadv(descriptor, [block.data], self.runs[run][0] + (start - starts[run]) * stride) < block.nbytes:
                raise EOFError("it has become shorter")
            if self.channels > 1:
                out[:count] = block[:: self.channels]
            out, start = out[count:], start + count


class Array(NamedTuple):
    """An array of a file, not yet read."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype  # of one component, where it is complex
    is_complex: bool
    load: Callable[[], Any]  # gives something to slice, with a last axis of I and Q where it is complex
    storage: Callable[[], Storage] | None = None  # its values as pairs, where they can be read in place
    column_major: bool = False

    @classmethod
    def of(
        cls,
        name: str,
        shape: tuple[int, ...],
        dtype: np.dtype,
        load: Callable[[], Any],
        storage: Callable[[np.dtype], Storage],
    ) -> "Array":
        """Describe values as NumPy or HDF5 store them. `storage` is given the dtype of a component."""
        if dtype.kind == "c" and dtype.itemsize <= 16:
            part = np.empty(0, dtype).real.dtype
        elif " ".join(dtype.names or ()).lower() in ("real imag", "re im", "r i", "i q"):
            if (part := dtype[0]).kind not in "iuf" or dtype != np.dtype([(x, part) for x in dtype.names or ()]):
                raise RecordingError(f"{name} has the dtype {dtype}. Save it as complex64 or complex128")
        else:
            return cls(name, shape, dtype, False, load, lambda: storage(dtype))
        return cls(name, shape, part, True, lambda: load()[()][..., None].view(part), lambda: storage(part))

    @property
    def sizes(self) -> list[int]:
        """Its shape without the axes of size 1."""
        return [size for size in self.shape if size != 1]

    @property
    def is_vector(self) -> bool:
        return self.is_complex and len(self.sizes) == 1 and 0 not in self.shape

    @property
    def is_stack(self) -> bool:
        """Whether it holds many examples."""
        return 0 not in self.shape and (len(self.sizes) == 2 if self.is_complex else self._has_pairs(3))

    @property
    def is_pairs(self) -> bool:
        """Whether it may be one capture, as real I and Q."""
        return not self.is_complex and self._has_pairs(2) and max(self.sizes) >= SHORTEST_ROW

    def _has_pairs(self, axes: int) -> bool:
        widest = {"f": 8, "i": 4, "u": 4}.get(self.dtype.kind, 0)
        return len(self.sizes) == axes and 2 in self.sizes and 0 < self.dtype.itemsize <= widest


def bytes_of(array: Array) -> int:
    return math.prod(array.shape) * array.dtype.itemsize * (1 + array.is_complex)
