"""Where a step's time goes: python -m bench.profile --help."""

from pathlib import Path
from typing import Annotated

import torch
import typer
from torch.autograd import DeviceType

import rffm
from bench.harness import save
from bench.step import runner
from bench.workloads import Workload
from rffm.runtime import Runtime

STEPS = 3


def main(
    workload: Annotated[str, typer.Argument(help="Such as small:8x256.")],
    overrides: Annotated[list[str] | None, typer.Option("--set", help="As for rffm pretrain.")] = None,
    out: Annotated[Path | None, typer.Option(help="A JSON file for the results.")] = None,
) -> None:
    """Print the time and the calls a step of each GPU kernel, or of each op on a CPU."""
    config = rffm.load_config(Workload.parse(workload).preset, overrides or [])
    call, device = runner("rffm", Workload.parse(workload), config)[0], Runtime.of(config).device
    for _ in range(STEPS):
        call()
    with torch.profiler.profile() as profile:
        for _ in range(STEPS):
            call()
    on_gpu = any(event.device_type == DeviceType.CUDA for event in profile.events())
    if device.type == "cuda" and not on_gpu:
        print("CUPTI recorded no kernel, as where profiling needs privileges, so these are the host's times")
    events = [event for event in profile.key_averages() if (event.device_type == DeviceType.CUDA) == on_gpu]
    spent = {
        x.key: ((x.self_device_time_total if on_gpu else x.self_cpu_time_total) / STEPS, x.count / STEPS)
        for x in events
    }
    rows = sorted(spent.items(), key=lambda item: -item[1][0])
    for name, (microseconds, calls) in [("total", tuple(map(sum, zip(*spent.values(), strict=True)))), *rows[:25]]:
        print(f"{microseconds:12,.0f} us {calls:6.0f} calls  {name:.80}")
    times = {name: {"microseconds": microseconds, "calls": calls} for name, (microseconds, calls) in rows}
    save(out, device, {"kernels" if on_gpu else "host": times})


if __name__ == "__main__":
    typer.run(main)
