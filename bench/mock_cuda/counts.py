"""What the mock has counted. Only a process that runs on it can import this."""

import ctypes
import itertools
import os
import statistics
import sys
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import NamedTuple, Self

import torch

from bench.mock_cuda import HERE, ROOT

_library, _Observer = ctypes.CDLL("libcuda.so.1"), ctypes.CFUNCTYPE(None)


class Counts(NamedTuple):
    launches: int  # kernels, memsets and copies within the card, outside any graph
    triton_launches: int  # of those
    blas_launches: int  # of those
    copies: int  # between the host and the card
    syncs: int  # waits for work that is still queued
    drains: int  # syncs that leave nothing queued, so that the card idles
    graphs: int  # recorded
    replays: int
    replays_ahead: int  # queued before the host waited for the previous one
    replayed_launches: int
    violations: int  # of the rules of stream capture
    allocations: int  # of device or pinned memory, by the driver
    tma_descriptors: int
    thread_ms: float  # processor time of the calling thread, without the time that a real driver takes
    process_ms: float  # the same for all threads

    @classmethod
    def now(cls) -> "Counts":
        counted = (ctypes.c_long * (len(cls._fields) - 2)).in_dll(_library, "mock_counts")
        return cls(*counted, 1e3 * time.thread_time(), 1e3 * time.process_time())

    def since(self, start: "Counts") -> "Counts":
        return Counts(*(end - begin for end, begin in zip(self, start, strict=True)))


class Trace:
    """The counts of a `with` block: in all, between graph replays, and for each line that syncs."""

    def __init__(self) -> None:
        self.sync_sites: Counter[str] = Counter()
        self._replays: list[Counts] = []

    def __enter__(self) -> Self:
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()
        _traces.append(self)
        self._start = Counts.now()
        return self

    def __exit__(self, *_: object) -> None:
        self.total = Counts.now().since(self._start)
        _traces.remove(self)
        self.peak_allocated, self.peak_reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()

    @property
    def steps(self) -> list[Counts]:
        """The counts from each graph replay to the next, which is one training step unless the batch is split."""
        return [end.since(start) for start, end in itertools.pairwise(self._replays)]

    @property
    def median_step(self) -> Counts:
        return Counts(*map(statistics.median_low, zip(*self.steps, strict=True)))

    def summary(self) -> str:
        columns = {"in all": self.total} | ({"replay to replay, median": self.median_step} if self.steps else {})
        lines = [f"\nMock {os.environ['MOCK_CUDA_CARD']:<15}" + "".join(f"{title:>26}" for title in columns)]
        for name, *values in zip(Counts._fields, *columns.values(), strict=True):
            lines.append(f"{name:<20}" + "".join(f"{round(value, 1):>26,}" for value in values))
        lines.append(f"peak GB: {self.peak_allocated / 1e9:.2f} allocated, {self.peak_reserved / 1e9:.2f} reserved")
        return "\n".join(lines + [f"{count:>7,} syncs at {site}" for site, count in self.sync_sites.most_common(12)])


_traces: list[Trace] = []


@_Observer
def _on_sync() -> None:
    """Charge the sync to the innermost line of this project."""
    frames = ((Path(frame.f_code.co_filename), line) for frame, line in traceback.walk_stack(sys._getframe()))
    ours = (
        f"{path.relative_to(ROOT)}:{line}"
        for path, line in frames
        if path.is_relative_to(ROOT) and not path.is_relative_to(HERE) and "site-packages" not in path.parts
    )
    site = next(ours, "a line outside the project")
    for trace in _traces:
        trace.sync_sites[site] += 1


@_Observer
def _on_replay() -> None:
    for trace in _traces:
        trace._replays.append(Counts.now())


for _name, _observer in {"mock_on_sync": _on_sync, "mock_on_replay": _on_replay}.items():
    ctypes.c_void_p.in_dll(_library, _name).value = ctypes.cast(_observer, ctypes.c_void_p).value
