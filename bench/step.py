"""The training step beside the peer's, timed in turn on random data: python -m bench.step --help."""

import functools
import json
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import transformers
import typer

import rffm
from bench.peer import PeerStep
from rffm.runtime import Runtime


class Workload(NamedTuple):
    preset: str
    batch_size: int
    patches: int
    masks: str = "full"  # or "ragged", with half padding, or "no-metadata"

    @classmethod
    def parse(cls, text: str) -> "Workload":
        preset, shape, *masks = text.split(":")
        return cls(preset, *map(int, shape.split("x")), *masks)

    def batch(self, patch_size: int) -> rffm.PatchBatch:
        size, samples = self.batch_size, self.patches * patch_size
        shares = (torch.arange(size) + 0.5) / size if self.masks == "ragged" else torch.ones(size)
        signal = torch.randn(size, samples, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
        metadata = {"full": [1e6, 433e6, 2e5], "ragged": [1e6, 433e6, 2e5], "no-metadata": [1e6, torch.nan, torch.nan]}
        return rffm.prepare_batch(signal, patch_size, (shares * samples).long(), [metadata[self.masks]] * size)


WORKLOADS = {
    "cpu": ["small:8x256", "small:2x1024", "small:8x256:ragged", "mini:32x64"],
    "cuda": ["small:256x256", "small:64x1024", "small:256x256:ragged", "small:256x256:no-metadata", "mini:32x64"],
}
VARIANTS = {"cpu": ["eager", "compiled"], "cuda": ["eager", "compiled", "compiled+graphs", "liger"]}


def in_turn(calls: dict[str, Callable[[], object]], seconds: float) -> dict[str, list[float]]:
    """Warm each call up, then time them round by round, so that a change in the machine's speed meets all alike."""
    for call in calls.values():
        for _ in range(3):
            call()
    times: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or min(map(len, times.values())) < 5:
        for name, call in calls.items():
            started = time.perf_counter()
            call()  # a step ends by waiting for the device
            times[name].append(time.perf_counter() - started)
    return times


def measure(workload: Workload, variants: list[str], overrides: list[str], seconds: float) -> dict[str, list[float]]:
    """The first quartile, median and third quartile of valid tokens a second, for us and each variant of the peer."""
    config = rffm.load_config(workload.preset, overrides)
    step = rffm.build_step(rffm.build_task(config), config)
    device, dtype = step.runtime.device, step.runtime.dtype
    batch = workload.batch(config.model.patch_size).to(device)
    calls = {"rffm": functools.partial(step, batch)}
    for variant in variants:
        calls[variant] = functools.partial(
            PeerStep(config, device, dtype, variant), batch, workload.masks == "no-metadata"
        )
    times = in_turn(calls, seconds)
    return {name: statistics.quantiles(batch.valid_tokens / t for t in spent) for name, spent in times.items()}


def machine(device: torch.device) -> dict[str, object]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.cpu.get_capabilities()["cpu_name"]
    return {
        "device": name,
        "instruction_set": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }


def main(
    workloads: Annotated[list[str] | None, typer.Argument(help="Such as small:8x256 or mini:32x64:ragged.")] = None,
    variant: Annotated[list[str] | None, typer.Option(help="eager, compiled, compiled+graphs or liger.")] = None,
    overrides: Annotated[list[str] | None, typer.Option("--set", help="As for rffm pretrain.")] = None,
    seconds: Annotated[float, typer.Option(help="Of timing, for each workload.")] = 20,
    out: Annotated[Path | None, typer.Option(help="A JSON file for the results.")] = None,
) -> None:
    """Time the step beside the peer's variants, and print the ratio to the fastest."""
    device = Runtime.of(rffm.load_config("mini", overrides or [])).device
    results = {}
    print(machine(device))
    for name in workloads or WORKLOADS[device.type]:
        torch.compiler.reset()
        results[name] = rates = measure(
            Workload.parse(name), variant or VARIANTS[device.type], overrides or [], seconds
        )
        ours, *peers = (median for _, median, _ in rates.values())
        figures = ", ".join(f"{who} {median:,.0f}" for who, (_, median, _) in rates.items())
        print(f"{name:<26} {ours / max(peers):.2f}x  tokens/s: {figures}", flush=True)
    if out:
        out.write_text(json.dumps({"machine": machine(device), "tokens_per_second_quartiles": results}, indent=1))


if __name__ == "__main__":
    typer.run(main)
