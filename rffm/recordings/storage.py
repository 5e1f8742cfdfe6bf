"""Where samples lie. A storage only describes that, so a corpus holds no file open until it is read."""

import functools
import mmap
import os
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from rffm.errors import RecordingError
from rffm.recordings import limits


class Rows(Protocol):
    def __getitem__(self, span: slice, /) -> np.ndarray:
        """I and Q, of shape (count, 2). The span is within bounds."""


class Storage(Protocol):
    def open(self) -> Rows: ...

    def __hash__(self) -> int: ...


@functools.lru_cache(maxsize=limits.OPEN_FILES)
def opened(storage: Storage) -> Rows:
    return storage.open()


def map_file(file: os.PathLike[str]) -> mmap.mmap:
    descriptor = os.open(file, os.O_RDONLY)
    try:
        return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    finally:
        os.close(descriptor)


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


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker shares the file, and may end first
        path.unlink(missing_ok=True)


class Extent(NamedTuple):
    """Bytes of a file: all of it, or a member of an archive."""

    file: os.PathLike[str]
    offset: int
    size: int

    def head(self, limit: int) -> bytes:
        with Path(self.file).open("rb") as file:
            file.seek(self.offset)
            return file.read(min(limit, self.size))


@dataclass(frozen=True, eq=False)
class Mapped:
    """Runs of samples in a file, with other bytes between them."""

    file: os.PathLike[str]
    component: np.dtype
    runs: Sequence[tuple[int, int]]  # each one's byte offset, and its number of samples
    channels: int = 1  # interleaved; the offsets are those of the one to read

    def open(self) -> Rows:
        buffer, size = map_file(self.file), self.component.itemsize
        strides = (2 * size * self.channels, size)
        views = [np.ndarray((count, 2), self.component, buffer, offset, strides) for offset, count in self.runs]
        return views[0] if len(views) == 1 else _Joined(views)

    def read_into(self, out: np.ndarray, start: int) -> bool:
        """Fill `out` with one system call, if the bytes lie in the file as they should in it. Returns whether it did.

        For scattered windows that beats a map, which has to be made again when files are many, and reads far ahead.
        """
        if len(self.runs) > 1 or self.channels > 1 or out.dtype != self.component or not hasattr(os, "preadv"):
            return False
        descriptor = os.open(self.file, os.O_RDONLY)
        try:
            if os.preadv(descriptor, [out.data], self.runs[0][0] + start * 2 * out.itemsize) < out.nbytes:
                raise EOFError("it has become shorter")
            return True
        finally:
            os.close(descriptor)


class _Joined:
    def __init__(self, views: list[np.ndarray]) -> None:
        self.views, self.starts = views, np.cumsum([0] + [len(view) for view in views[:-1]]).tolist()

    def __getitem__(self, span: slice) -> np.ndarray:
        first, last = (bisect_right(self.starts, at) - 1 for at in (span.start, max(span.start, span.stop - 1)))
        parts = [
            self.views[run][max(span.start - self.starts[run], 0) : span.stop - self.starts[run]]
            for run in range(first, last + 1)
        ]
        # Unless told the type, NumPy would turn big-endian parts into native ones.
        return parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=parts[0].dtype)
