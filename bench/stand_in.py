"""Real Triton launches on a machine with no GPU: compiled for one, or only recorded. Nothing runs.

It uses private Triton API, and needs a process of its own, with TRITON_INTERPRET unset.
"""

import re
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager

import rffm
import rffm_kernels.triton
from rffm_kernels import backends

SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448}
INSTRUCTIONS = {  # in PTX
    "mma": r"\b(?:mma\.sync|tcgen05\.mma)",
    "wgmma": r"\bwgmma\.mma_async",
    "tma": r"\bcp\.async\.bulk\.tensor",
    "loads_16b": r"\bld\.global\S*\.v(?:[48]\.b32|[24]\.b64)|\bcp\.async\.c[ag]\.shared\.global .*, 0x10\b",
    "loads_2b": r"\bld\.global\.b16",
    "stores_2b": r"\bst\.global\.b16",
}


class StandInDriver:
    """Answers Triton's questions about the device, and notes each launch's kernel instead of running it."""

    def __init__(self, arch: int) -> None:
        self.arch, self.utils = arch, self
        self.kernels: dict[str, Any] = {}  # the metadata of each, by its hash
        driver.set_active(self)

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> str:
        return f"stand-in:{self.arch}"  # keys Triton's caches

    def get_current_stream(self, device: Any = None) -> int:
        return 0

    def get_device_properties(self, device: Any) -> dict[str, int]:
        return {"max_shared_mem": SHARED_BYTES[self.arch]}  # Triton raises where a kernel needs more

    def load_binary(self, name: str, binary: bytes, shared: int, device: Any) -> tuple:
        return None, binary, 0, 0, 1024

    def launcher_cls(self, source: Any, meta: Any) -> Callable[..., Any]:
        return lambda *_: self.kernels.setdefault(meta.hash, meta)


def resources(meta: Any) -> dict[str, Any]:
    """Return the registers, the bytes of stack and shared memory, and the instruction counts of a compiled kernel."""
    cubin, ptx = (get_cache_manager(meta.hash).get_file(f"{meta.name}.{kind}") for kind in ("cubin", "ptx"))
    usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, spills = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    counts = {name: len(re.findall(pattern, Path(ptx).read_text())) for name, pattern in INSTRUCTIONS.items()}
    memory = {"registers": registers, "spills": spills, "shared": meta.shared, "stages": meta.num_stages}
    return {"kernel": meta.name, **memory, **counts}


def allow_triton(fused: bool = True) -> None:
    """Let the Triton back end take tensors on the CPU, in its fused form or its unfused one."""
    rffm_kernels.triton.obstacle = lambda device, head_width: None
    rffm_kernels.triton.fuses = lambda dtype, head_width: fused
    backends.tunings.clear()


def dry_step(preset: str, layers: int, batch_size: int) -> Callable[[], None]:
    """Return a call that makes the launches of one bf16 step. Its results are noise."""
    settings = ["backend=triton", "device=cpu", "precision=bf16", "train.micro_batch_tokens=1e9"]
    config = rffm.load_config(preset, [*settings, f"model.layers={layers}"])
    step = rffm.build_step(rffm.build_task(config), config)
    samples = torch.ones(batch_size, config.data.patches * config.model.patch_size, dtype=torch.complex64)
    batch = rffm.prepare_batch(samples, config.model.patch_size, metadata=torch.ones(batch_size, 3))

    def call() -> None:
        with suppress(rffm.NonFiniteError):
            step(batch)

    return call
