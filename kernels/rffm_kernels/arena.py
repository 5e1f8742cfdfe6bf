"""Memory for large CPU tensors, which is kept from step to step.

The C library hands such blocks back to the system when they are freed, and a step then spends up to a fifth of its time
on page faults. Like a GPU's caching allocator, the arena keeps what it has mapped until `release` is called.
"""

import bisect
import ctypes
import math
import mmap
import os
import platform
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

SMALLEST = 1 << 16  # bytes: the C library reuses smaller blocks by itself
REGION = 1 << 28  # mapped at a time; pages that are never touched cost nothing
ALIGNMENT = 1 << 12


class Region:
    def __init__(self, size: int) -> None:
        self.map = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # only Linux has huge pages to ask for
            self.map.madvise(mmap.MADV_HUGEPAGE)
        self.free = [(0, size)]  # starts and ends, in order
        self.returned: deque[tuple[int, int]] = deque()  # a tensor may die on any thread, at any time

    def take(self, size: int) -> np.ndarray | None:
        """Return the lowest free block that is large enough. It comes back when the array is collected."""
        while self.returned:
            self._merge(*self.returned.pop())
        for i, (start, end) in enumerate(self.free):
            if end - start >= size:
                self.free[i : i + 1] = [(start + size, end)] if end - start > size else []
                block = np.ndarray(size, np.uint8, self.map, start)
                weakref.finalize(block, self.returned.append, (start, start + size)).atexit = False
                return block
        return None

    def _merge(self, start: int, end: int) -> None:
        low = high = bisect.bisect(self.free, (start, end))
        if low and self.free[low - 1][1] == start:
            start, low = self.free[low - 1][0], low - 1
        if high < len(self.free) and self.free[high][0] == end:
            end, high = self.free[high][1], high + 1
        self.free[low:high] = [(start, end)]


_regions: list[Region] = []
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def empty(like: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Return `like.new_empty`, with `like`'s shape by default."""
    shape, dtype = like.shape if shape is None else shape, dtype or like.dtype
    # In deterministic mode torch fills new memory with NaN, which the tests rely on.
    real = type(like) in (Tensor, torch.nn.Parameter) and like.is_cpu and hasattr(mmap, "MAP_PRIVATE")
    size = math.prod(shape) * dtype.itemsize if real else 0
    if not real or size < SMALLEST or torch.are_deterministic_algorithms_enabled():
        return like.new_empty(shape, dtype=dtype)
    storage = torch.from_numpy(_take(-(-size // ALIGNMENT) * ALIGNMENT)).untyped_storage()
    return like.new_empty(0, dtype=dtype).set_(storage, 0, shape)  # type: ignore[call-overload]


def _take(size: int) -> np.ndarray:
    with _lock:
        for region in _regions:
            if (block := region.take(size)) is not None:
                return block
        _regions[:] = [region for region in _regions if region.free != [(0, len(region.map))]]  # idle and too small
        try:
            _regions.append(Region(max(REGION, size)))
        except OSError as error:
            raise MemoryError(f"{size:,} bytes could not be mapped") from error
    return _take(size)


def release() -> None:
    """Give the memory back to the system. A region that still holds a tensor goes when that tensor does."""
    with _lock:
        _regions.clear()


def trim_heap() -> None:
    """Have glibc give back the free pages of its heap, which the arena's tensors will not reuse."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
