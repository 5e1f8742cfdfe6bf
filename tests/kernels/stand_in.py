"""Compiles the real Triton launches for an NVIDIA GPU on a machine that has none, and prints what they need as JSON.

    python -m tests.kernels.stand_in 90

It uses private Triton API, and needs a process of its own, with TRITON_INTERPRET unset.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

import rffm_kernels.triton
from rffm_kernels.equivalence import TOLERANCES, results
from rffm_kernels.table import OPS, Draw

SHARED_BYTES = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448}
INSTRUCTIONS = {"mma": r"\bHMMA", "wgmma": r"\bHGMMA", "spills": r"\bSTL\b", "wide_loads": r"\bLDG(?:STS)?\.\S*128"}


class StandInDriver:
    """Answers Triton's questions about the device, and records launches instead of making them."""

    def __init__(self, arch):
        self.arch, self.launches, self.utils = arch, [], self

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return f"stand-in:{self.arch}"  # keys Triton's caches

    def get_current_stream(self, device=None):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_BYTES[self.arch]}

    def load_binary(self, name, binary, shared, device):
        return None, binary, 0, 0, 1024

    def launcher_cls(self, source, meta):
        return lambda x, y, z, stream, binary, *_: self.launches.append((meta, binary))


def resources(meta, binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary)
        cubin.flush()
        command = [knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        listing = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
    counts = {name: len(re.findall(pattern, listing)) for name, pattern in INSTRUCTIONS.items()}
    return {"kernel": meta.name, "registers": int(re.search(r"REG:(\d+)", listing)[1]), "shared": meta.shared, **counts}


def main(arch):
    driver.set_active(stand_in := StandInDriver(arch))
    rffm_kernels.triton.obstacle = lambda device, head_width: None
    found = []
    for op in OPS:
        for dtype in TOLERANCES:
            cases = {"small": op.workload(2, 64)} if op.name not in ("norms", "adamw") else {"odd": op.cases["odd"]}
            if dtype != torch.float16:  # it differs from bf16 in conversions alone
                cases |= {name: case for name, case in op.cases.items() if name in ("width 32", "width 128")}
            if dtype == torch.bfloat16:
                cases |= {name: op.cases[name] for name in ("odd", "one")}  # Triton specializes on sizes of 1
            for name, case in cases.items():
                results(op.function, op.arguments(Draw(dtype, "cpu"), *case), "triton")
                found += [{"case": name, "dtype": str(dtype), **resources(*launch)} for launch in stand_in.launches]
                stand_in.launches.clear()
    print(json.dumps(found))


if __name__ == "__main__":
    main(int(sys.argv[1]))
