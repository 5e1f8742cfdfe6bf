"""Interleaved timing, and results that say where they came from."""

import importlib.metadata
import json
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rffm_kernels.equivalence import device_seconds

CPU = torch.device("cpu")


def in_turn(
    calls: dict[str, Callable[[], object]], seconds: float, clock: torch.device = CPU, rounds: int = 5
) -> dict[str, list[float]]:
    """Time warm calls round by round, so that a change in the machine's speed meets all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + seconds
    while calls and (time.perf_counter() < deadline or rounds > 0):
        for name, call in calls.items():
            times[name].append(device_seconds(call, clock))
        rounds -= 1
    return times


def machine(device: torch.device) -> dict[str, Any]:
    packages = {package.name.replace("_", "-"): package.version for package in importlib.metadata.distributions()}
    return {
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else torch.cpu.get_capabilities()["cpu_name"],
        "instruction_set": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        **{name: packages.get(name) for name in ("torch", "triton", "transformers", "liger-kernel")},
    }


def save(path: Path | None, device: torch.device, results: Any) -> None:
    if path:
        path.write_text(json.dumps({"machine": machine(device), "results": results}, indent=1) + "\n")
