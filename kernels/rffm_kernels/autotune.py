"""Autotuning: choose the fastest variant of a Triton op that agrees with its reference.

The candidates run in a child process, worker.py, because an illegal address breaks a process's CUDA context for good,
and a deadlocked kernel never returns. Each measurement is cached on disk, so a later process repeats the search
without starting a worker.
"""

import hashlib
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import torch
import triton
from triton.runtime.cache import get_cache_manager

from rffm_kernels.triton.tiles import KERNELS, candidates
from rffm_kernels.variants import DEFAULT, Measurement, Problem, Variant

WORKER = [sys.executable, "-P", "-m", "rffm_kernels.worker"]
MARGIN = 0.99  # a later candidate must beat this fraction of the best time, so that noise alone moves no choice
# How a worker ends by a candidate's fault. Any other end, such as the SIGKILL of a scheduler, blames no candidate.
FATAL = {-signal.SIGALRM: "hangs", -signal.SIGSEGV: "crashes", -signal.SIGABRT: "crashes"}

log = logging.getLogger("rffm_kernels")


class WorkerError(Exception):
    """The worker ended for a reason that is no candidate's: it may have no memory, or no access to the GPU."""


class Worker:
    """The child process. It starts when it is needed, and exits when it is idle or has lost its CUDA context."""

    def __init__(self) -> None:
        self.process: subprocess.Popen | None = None
        self.has_answered, self.failure = False, ""
        self.lock = threading.Lock()

    def ask(self, *request: Any) -> Measurement:
        """Return the answer to a request, or a rejection if that made the worker hang or crash."""
        with self.lock:
            while self.has_answered or not self.failure:  # one that never worked is not started again
                was_idle, process = self.process is not None, self.process or self._start()
                self.process = process
                try:
                    self.connection.send(request)
                    answer, self.has_answered = self.connection.recv(), True
                    return answer
                except (EOFError, ConnectionError):
                    self.process, status = None, process.wait()
                except BaseException:  # after Ctrl-C, its answer would be taken for that of the next request
                    process.kill()
                    self.process = None
                    raise
                with self.output:
                    self.output.seek(0)
                    if status in FATAL:
                        return Measurement(rejection=FATAL[status], fatal=True)
                    if status or not was_idle:
                        self.failure = last_line(self.output.read()) or f"exit status {status}"
                        break
            raise WorkerError(self.failure)

    def _start(self) -> subprocess.Popen:
        self.connection, theirs = Pipe()
        self.output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        with theirs:
            return subprocess.Popen(
                [*WORKER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self.output,
                stderr=self.output,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )


worker = Worker()


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip()[:200]


def tune(problem: Problem, may_use_cudnn: bool, source: str) -> tuple[Variant | None, dict[Variant, Measurement]]:
    """Return the best variant, or None if none of Triton's passed, and what was measured of each candidate.

    The search is greedy: each change is tried on the best variant so far. `source` is a hash of the kernels' source.
    """
    has_tma = problem.device.type != "cuda" or torch.cuda.get_device_capability(problem.device) >= (9, 0)
    changes, cache = list(search_space(problem, has_tma, may_use_cudnn)), Cache(problem, source)
    best, compiled = None, False
    measured: dict[Variant, Measurement] = {}
    try:
        for i, change in enumerate(changes):
            if not (change.fused or best):
                break
            tiles = dict(best.tiles + change.tiles if best and change.fused else change.tiles)
            variant = change._replace(tiles=tuple(tiles.items()))
            if not (found := cache.get(variant)):
                if not compiled:
                    torch.cuda.empty_cache()  # the worker needs room on the GPU
                    worker.ask("compile", problem, changes[i:])  # if that crashes it, measuring finds the culprit
                    compiled = True
                cache.put(variant, found := worker.ask("measure", problem, variant, best))
                if found.fatal and (best or change == DEFAULT):  # or else the fault is likely the default's again
                    log.warning(f"Autotuning {problem.op}: skipping [{change}] from now on, which {found.rejection}")
            measured[variant] = found
            if not found.rejection and (best is None or found.seconds < MARGIN * measured[best].seconds):
                best = variant
    except WorkerError as error:
        unchecked = "" if measured else "; its default variant runs unchecked, and `rffm doctor` can check it"
        log.warning(f"Autotuning {problem.op} stopped ({error}){unchecked}")
        return best if measured else DEFAULT, measured
    return best, measured


def search_space(problem: Problem, has_tma: bool, may_use_cudnn: bool) -> Iterator[Variant]:
    """Yield the candidates in the order of the search, each as its difference from the default."""
    op, _, dtype, sizes = problem
    tiles = {
        kernel: [tile for tile in candidates(kernel, dtype, sizes.head_width) if has_tma or not tile.persistent]
        for kernel in KERNELS.get(op, ())
    }
    yield DEFAULT
    yield from (Variant("triton", tiles=((kernel, tile),)) for kernel in tiles for tile in tiles[kernel][1:])
    if sizes.spare_memory:
        for tile in tiles.get(kernel := "project_swiglu_backward", ()):  # with less to do, it may want another tile
            yield Variant("triton", saves_gate_up=True, tiles=((kernel, tile),))
        yield Variant("triton", fused=False)
    if may_use_cudnn and sizes.length > 0 and (sizes.spare_memory or op == "causal_attention"):
        yield Variant("triton", fused=False, cudnn=True)  # SDPA pays for padding, so only where there is little


class Cache:
    """The measurements of one problem, in Triton's cache."""

    def __init__(self, problem: Problem, source: str) -> None:
        op, device, dtype, sizes = problem
        gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
        key = op, dtype, sizes._replace(spare_memory=0), gpu, torch.__version__, triton.__version__, source
        self.files = get_cache_manager(_hash(key))

    def get(self, variant: Variant) -> Measurement | None:
        with suppress(OSError, ValueError, TypeError):
            return Measurement(*json.loads(Path(self.files.get_file(f"rffm-{_hash(variant)}.json")).read_text()))
        return None

    def put(self, variant: Variant, found: Measurement) -> None:
        if found.repeatable:
            with suppress(OSError):
                self.files.put(json.dumps(found), f"rffm-{_hash(variant)}.json", binary=False)


def _hash(key: tuple) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()
