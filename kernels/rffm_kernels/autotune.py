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
    """The worker ended, with this exit status and last line of output."""


class Worker:
    """The child process. It starts when it is needed, and exits when it is idle or has lost its CUDA context."""

    def __init__(self) -> None:
        self.process: subprocess.Popen | None = None
        self.lock = threading.Lock()

    def ask(self, *request: Any) -> Any:
        with self.lock:
            while True:
                process = self.process = self.process or self._start()
                try:
                    self.connection.send(request)
                    return self.connection.recv()
                except (EOFError, ConnectionError):
                    self.process, status = None, process.wait()
                    with self.output:
                        self.output.seek(0)
                        if status:
                            raise WorkerError(status, last_line(self.output.read())) from None
                except BaseException:  # after Ctrl-C, its answer would be taken for that of the next request
                    process.kill()
                    self.process = None
                    raise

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
    op, device, dtype, sizes = problem
    sizes = sizes._replace(spare_memory=0)  # it changes no measurement
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    changes = list(search_space(problem, not gpu or torch.cuda.get_device_capability(device) >= (9, 0), may_use_cudnn))
    cache = get_cache_manager(_hash(op, dtype, sizes, gpu, torch.__version__, triton.__version__, source))
    best, compiled = None, False
    measured: dict[Variant, Measurement] = {}
    for i, change in enumerate(changes):
        ours = change.fused and not change.cudnn
        if not (ours or best):
            break
        variant = change._replace(tiles=tuple(dict(best.tiles + change.tiles).items())) if ours and best else change
        file = f"rffm-{_hash(variant)}.json"
        try:
            found = Measurement(*json.loads(Path(cache.get_file(file) or "").read_text()))
        except (OSError, ValueError, TypeError):
            try:
                compiled = compiled or _compile(problem, changes[i:])
                found = _measure(problem, variant, best)
            except WorkerError as error:
                status, line = error.args
                outcome = "the best variant so far" if best else "its default variant, unchecked"
                log.warning(f"Autotuning {op} stopped ({line or f'status {status}'}); running {outcome}")
                return best or (None if measured else DEFAULT), measured
            if found.rejection.startswith(("breaks", *FATAL.values())) and (best or not measured):
                log.warning(f"Autotuning {op}: skipping [{change}] from now on, which {found.rejection}")
            if found.repeatable:
                with suppress(OSError):
                    cache.put(json.dumps(found), file, binary=False)
        measured[variant] = found
        if not found.rejection and (best is None or found.seconds < MARGIN * measured[best].seconds):
            best = variant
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


def _compile(problem: Problem, variants: list[Variant]) -> bool:
    """Have the worker fill Triton's cache on all cores. If a compiler crashes it, `_measure` finds the culprit."""
    torch.cuda.empty_cache()  # the worker needs room on the GPU
    try:
        worker.ask("compile", problem, variants)
    except WorkerError as error:
        if error.args[0] not in FATAL:
            raise
    return True


def _measure(problem: Problem, variant: Variant, baseline: Variant | None) -> Measurement:
    try:
        return worker.ask("measure", problem, variant, baseline)
    except WorkerError as error:
        if error.args[0] not in FATAL:
            raise
        return Measurement(rejection=FATAL[error.args[0]])


def _hash(*key: Any) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()
