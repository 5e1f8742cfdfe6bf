"""A step's peak memory above the idle process, on Linux and a CPU: python -m bench.memory --help."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

import rffm
from bench.harness import CPU, save
from bench.step import runner
from bench.workloads import Workload

STEPS = 5


def megabytes(name: str, workload: Workload) -> float:
    """Idle is after the imports, and before the model."""
    idle = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    call, _ = runner(name, workload, rffm.load_config(workload.preset, ["device=cpu"]))
    for _ in range(STEPS):
        call()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - idle) * 1024 / 1e6


def main(
    workloads: Annotated[list[str] | None, typer.Argument(help="By default small:8x256.")] = None,
    run: Annotated[list[str] | None, typer.Option(help="rffm, eager or compiled.")] = None,
    out: Annotated[Path | None, typer.Option(help="A JSON file for the results.")] = None,
) -> None:
    """Run each in a process of its own, and print its peak."""
    results = {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for text in workloads or ["small:8x256"]:
            peaks = {
                name: pool.submit(megabytes, name, Workload.parse(text)).result() for name in run or ["rffm", "eager"]
            }
            results[text] = peaks
            print(f"{text:<26}MB: {', '.join(f'{name} {peak:,.0f}' for name, peak in peaks.items())}", flush=True)
    save(out, CPU, results)


if __name__ == "__main__":
    typer.run(main)
