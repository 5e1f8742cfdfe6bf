"""The child process of autotune.py: it compiles, checks and times the variants that it is sent.

Nothing on the GPU outlives a request, so no candidate sees another's stray store or in-place update.
"""

import functools
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from unittest import mock

import torch
import triton
from torch import Tensor

from rffm_kernels.autotune import last_line
from rffm_kernels.equivalence import TOLERANCES, device_seconds, errors, forward_and_backward, oracle, results
from rffm_kernels.table import OPS, Draw
from rffm_kernels.variants import Measurement, Problem, Variant

CHECKED_LENGTHS = [515, 0, 1, 259, 64]  # several tiles of every size, and the awkward lengths
TIMED_RUNS = 8
IDLE_SECONDS = 15  # then it exits, which frees the memory of its CUDA context
DEADLINE_SECONDS = 300  # for one request
COMPILER_THREADS = 16


def main() -> None:
    """Answer requests on the socket whose file descriptor is the last argument."""
    connection = Connection(int(sys.argv[-1]))
    with suppress(EOFError):
        while connection.poll(IDLE_SECONDS):
            name, problem, *arguments = connection.recv()
            signal.alarm(DEADLINE_SECONDS)  # it kills the process, even inside a call to the driver
            torch.cuda.set_device(problem.device if problem.device.type == "cuda" else -1)
            if name == "compile":
                compile_ahead(problem, *arguments)
            answer = measure(problem, *arguments) if name == "measure" else Measurement()
            if answer.fatal:
                connection.send(answer)
                break
            torch.cuda.empty_cache()  # before the parent goes on
            connection.send(answer)
            signal.alarm(0)
    os._exit(0)  # a broken context can abort Python's own clean-up


def compile_ahead(problem: Problem, variants: list[Variant]) -> None:
    """Compile all the variants' kernels in parallel, and launch none. `measure` reports those that fail."""
    arguments, run = _arguments(problem, CHECKED_LENGTHS, 3), triton.JITFunction.run
    with (
        ThreadPoolExecutor(min(COMPILER_THREADS, len(os.sched_getaffinity(0)))) as threads,
        triton.AsyncCompileMode(threads, ignore_errors=True),
        mock.patch.object(triton.JITFunction, "run", lambda *args, warmup, **more: run(*args, warmup=True, **more)),
        torch.autograd.set_multithreading_enabled(False),  # the mode holds on this thread only
    ):
        for variant in variants:
            with suppress(Exception):
                results(OPS[problem.op], arguments, variant)


def measure(problem: Problem, variant: Variant, baseline: Variant | None) -> Measurement:
    """Check a variant against float64 and, if its op has a choice, time it. `baseline` has passed before."""
    op, sizes = OPS[problem.op], problem.sizes
    tolerance, expected = op.slack * TOLERANCES[problem.dtype], oracle(op, _arguments(problem, CHECKED_LENGTHS, 3))
    try:
        error = max(errors(op, _arguments(problem, CHECKED_LENGTHS, 3), variant, expected).values())
        if not error <= tolerance:
            return Measurement(error, rejection=f"disagrees with the reference (error {error:.2g})")
        if not sizes.tokens:  # it has no choice to make
            return Measurement(error)

        # Races, and the later tiles of a persistent kernel, show only at full size.
        length = abs(sizes.length) or sizes.tokens
        workload = _arguments(problem, [length + 3] * (sizes.tokens // length))  # models add three metadata tokens
        if baseline and max(errors(op, workload, variant, results(op, workload, baseline)).values()) > 2 * tolerance:
            return Measurement(error, rejection="disagrees with the other variants at full size")
        call = forward_and_backward(functools.partial(op.function, backend=variant), workload)
        runs, seconds = [call()], []
        for _ in range(TIMED_RUNS):
            seconds.append(device_seconds(lambda: runs.append(call()), problem.device))
            if not same_bits(runs.pop(), runs[0]) and not variant.cudnn:  # cuDNN's backward pass uses atomics
                return Measurement(error, rejection="gives other bits from run to run, so it has a race")
        return Measurement(error, min(seconds))
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # a compiler can fail in any way
        if broken := _context_error(problem.device):
            return Measurement(rejection=f"breaks the CUDA context ({broken})", fatal=True)
        rejection = f"failed ({type(failure).__name__}: {last_line(str(failure))})"
        return Measurement(rejection=rejection, repeatable=isinstance(failure, triton.TritonError))


def same_bits(first: list[Tensor], second: list[Tensor]) -> bool:
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def _arguments(problem: Problem, lengths: list[int], padding: int = 0) -> tuple:
    op = OPS[problem.op]
    return op.arguments(Draw(problem.dtype, problem.device), *op.case(problem.sizes, lengths, padding))


def _context_error(device: torch.device) -> str | None:
    """Return the error that every CUDA call now raises, if there is one."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


if __name__ == "__main__":
    main()
