"""Real Triton launches on a machine with no GPU: compiled for one, or only recorded. Nothing runs.

It uses private Triton API, and needs a process of its own, with TRITON_INTERPRET unset.
"""

import re
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

import rffm
import rffm_kernels.triton
from rffm_kernels import backends

SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448}
INSTRUCTIONS = {
    "mma": r"\b(?:HMMA|UTC\w*MMA)",
    "wgmma": r"\bHGMMA",
    "tma": r"\bUTMALDG",
    "spills": r"\bSTL\b",
    "loads_16b": r"\bLDG(?:STS)?\.\S*128",
    "loads_2b": r"\bLDG\.\S*U16",
    "stores_2b": r"\bSTG\.\S*U16",
}


class StandInDriver:
    """Answers Triton's questions about the device, and keeps each launch's code instead of running it."""

    def __init__(self, arch: int) -> None:
        self.arch, self.utils = arch, self
        self.binaries: dict[bytes, Any] = {}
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
        return lambda x, y, z, stream, binary, *_: self.binaries.setdefault(binary, meta)


def resources(binary: bytes, meta: Any) -> dict[str, Any]:
    """Return the registers, shared memory and instruction counts of one compiled kernel."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary)
        cubin.flush()
        command = [knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        listing = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
    counts = {name: len(re.findall(pattern, listing)) for name, pattern in INSTRUCTIONS.items()}
    registers = int(re.findall(r"REG:(\d+)", listing)[0])
    return {"kernel": meta.name, "registers": registers, "shared": meta.shared, "stages": meta.num_stages, **counts}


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
