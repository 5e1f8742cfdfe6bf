"""First contact with a GPU: check each Triton op against its reference, time the candidates, and keep the choice."""

import functools
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict

import torch
import triton
from triton.runtime.cache import get_cache_manager

from rffm_kernels.backends import BackendError, Sizes, Verdict, fingerprint, say_once
from rffm_kernels.equivalence import TOLERANCES, errors, forward_and_backward, oracle
from rffm_kernels.table import OPS, Draw, Op
from rffm_kernels.timing import device_seconds
from rffm_kernels.triton.tiles import CANDIDATES, KERNELS

CHECKED_LENGTHS = [515, 0, 1, 259, 64]  # several tiles of every size, and the awkward lengths
MARGIN = 0.99  # a later candidate must beat this share of the best time, so that noise alone moves no choice


def tune(op: str, name: str, device: torch.device, dtype: torch.dtype, sizes: Sizes) -> Verdict:
    """`name` is `auto` or `triton`. Only a verdict in which one of our kernels passed is kept for later processes."""
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    key = repr((op, name, gpu, dtype, sizes, torch.__version__, triton.__version__, fingerprint()))
    cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    try:
        with open(cache.get_file("rffm.json") or "") as file:  # noqa: PTH123
            verdict = Verdict(**json.load(file))
    except (OSError, ValueError, TypeError):
        # A new thread has none of the caller's modes: no autocast, no no_grad, and none of the compiler's fake tensors.
        with ThreadPoolExecutor(1) as thread:
            verdict = thread.submit(Trial(OPS[op], name, device, dtype, sizes).run).result()
        if any(variant.startswith("triton:") and variant != "triton:plain" for variant in verdict.errors):
            with suppress(OSError):
                cache.put(json.dumps(asdict(verdict)), "rffm.json", binary=False)
    return verdict


class Trial:
    """Every candidate runs on arguments of its own, so none sees another's in-place update, nor the caller's data."""

    def __init__(self, op: Op, name: str, device: torch.device, dtype: torch.dtype, sizes: Sizes) -> None:
        self.op, self.name, self.device, self.dtype, self.sizes = op, name, device, dtype, sizes
        self.verdict = Verdict("")

    def run(self) -> Verdict:
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            best, is_block = self._best_tiles(), self.op.name.endswith("_block")
            fallback = f"{self.name}:plain" if is_block else "reference"
            if best and is_block:
                best = self._better(best, fallback)
            elif best and self.name == "auto" and self.sizes.length > 0:  # SDPA pays for padding, so only with little
                best = self._better(best, "reference:cudnn")
        self.verdict.variant = best or self._replace(fallback)
        return self.verdict

    def _best_tiles(self) -> str | None:
        """Try each kernel's other tiles in turn, beside the best so far for the rest."""
        best, pins = self._better(None, "triton:default"), ""
        for kernel in KERNELS.get(self.op.name, ()) if self.dtype != torch.float32 else ():
            for index in range(1, len(CANDIDATES[kernel])):
                best = self._better(best, f"triton:{pins}{kernel}={index}")
            pins = f"{best.partition(':')[2]}," if best and "=" in best else ""
        return best

    def _replace(self, fallback: str) -> str:
        problem = f"Triton's {self.op.name} {self.verdict.rejected['triton:default']}"
        if fallback == "reference" and self.name != "auto":
            raise BackendError(problem)
        say_once(f"{problem}; using {'the reference' if fallback == 'reference' else 'its unfused form'} instead")
        return fallback

    def _better(self, best: str | None, candidate: str) -> str | None:
        if not self._passes(candidate):
            return best
        return candidate if best is None or self._seconds(candidate) < MARGIN * self._seconds(best) else best

    def _passes(self, variant: str) -> bool:
        try:
            worst = max(errors(self.op, self._arguments(CHECKED_LENGTHS, 3), variant, self._expected).values())
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a compiler can fail in any way
            lines = [line for line in str(error).splitlines() if line.strip()] or [""]
            self.verdict.rejected[variant] = f"failed ({type(error).__name__}: {lines[-1].strip():.200})"
            return False
        if not worst <= self.op.slack * TOLERANCES[self.dtype]:
            self.verdict.rejected[variant] = f"disagrees with the reference (error {worst:.2g})"
            return False
        self.verdict.errors[variant] = worst
        return True

    def _seconds(self, variant: str) -> float:
        if variant not in self.verdict.seconds:
            call = forward_and_backward(functools.partial(self.op.function, backend=variant), self._workload)
            self.verdict.seconds[variant] = min(device_seconds(call, self.device) for _ in range(8))
        return self.verdict.seconds[variant]

    def _arguments(self, lengths: list[int], filler: int = 0) -> tuple:
        return self.op.arguments(Draw(self.dtype, self.device), *self.op.case(self.sizes, lengths, filler))

    @functools.cached_property
    def _expected(self) -> dict[str, torch.Tensor]:
        return oracle(self.op, self._arguments(CHECKED_LENGTHS, 3))

    @functools.cached_property
    def _workload(self) -> tuple:
        length = abs(self.sizes.length) or self.sizes.tokens
        return self._arguments([length + 3] * (self.sizes.tokens // length))  # models add three metadata tokens
