"""Compile the Triton launches for NVIDIA GPUs, and hold the code to our standards: python -m bench.gpu_code --help."""

import itertools
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import rffm
from bench.stand_in import StandInDriver, allow_triton, dry_step, resources
from rffm.runtime import sizes_of
from rffm_kernels.autotune import search_space
from rffm_kernels.equivalence import TOLERANCES, results
from rffm_kernels.table import OPS, Draw
from rffm_kernels.triton.tiles import KERNELS
from rffm_kernels.variants import Problem

JOBS = ["small:fused", "small:unfused", "small:tiles", "base:fused", "base:unfused", "base:tiles", "table:dtypes"]


def launch(arch: int, job: str) -> None:
    """`fused` and `unfused` are a preset's step, `tiles` its candidates, and `dtypes` the table's awkward cases."""
    preset, part = job.split(":")
    allow_triton(fused=part != "unfused")
    if part in ("fused", "unfused"):
        dry_step(preset, layers=2, batch_size=1)()
    elif part == "tiles":
        sizes = sizes_of(rffm.load_config(preset))._replace(spare_memory=1)
        for op in map(OPS.get, KERNELS):
            arguments = op.arguments(Draw(torch.bfloat16, "cpu"), *op.case(sizes, [16], 0))
            for variant in search_space(
                Problem(op.name, torch.device("cpu"), torch.bfloat16, sizes), arch >= 90, False
            ):
                if variant.tiles:
                    results(op, arguments, variant)
    else:
        for op, dtype in itertools.product(OPS.values(), TOLERANCES):
            if not (op.cpp_only or (op.name.endswith("_block") and dtype == torch.float32)):  # never Triton on a GPU
                names = {torch.bfloat16: ["odd"], torch.float16: ["one"], torch.float32: ["odd", "width 128"]}[dtype]
                for case in filter(None, map(op.cases.get, names)):
                    results(op, op.arguments(Draw(dtype, "cpu"), *case), "triton")


def compile_job(arch: int, job: str) -> list[dict[str, Any]]:
    torch.set_num_threads(1)
    stand_in = StandInDriver(arch)
    launch(arch, job)
    return [{"arch": arch, "job": job, **resources(*kernel)} for kernel in stand_in.binaries.items()]


def faults(row: dict[str, Any]) -> list[str]:
    """Return what is wrong with a kernel of a real step. Too much shared memory has already raised."""
    if row["job"].startswith("table") or row["kernel"] == "_locate_tiles":  # a search, which loads one offset at a time
        return []
    matrix, hopper = row["kernel"].startswith(("_attention", "_project")), row["arch"] == 90
    found = {
        "spills": hopper and row["spills"],
        "no matrix instructions": matrix and not row["wgmma" if hopper else "mma"],
        "no 16-byte loads": not (row["loads_16b"] or row["tma"]),
        "TMA loads are not pipelined": 0 < row["tma"] < 2 * row["stages"],
        "2-byte accesses": row["loads_2b"] or row["stores_2b"],
    }
    return [fault for fault, present in found.items() if present]


def main(
    jobs: Annotated[list[str] | None, typer.Argument(help=f"By default {' '.join(JOBS)}.")] = None,
    arch: Annotated[list[int] | None, typer.Option(help="By default 80, 89, 90 and 100.")] = None,
    processes: int | None = None,
    out: Annotated[Path | None, typer.Option(help="A JSON file for the results.")] = None,
) -> None:
    """Print each kernel's registers, shared memory and instructions, and fail if any has a fault."""
    work = list(itertools.product(arch or [90, 80, 89, 100], jobs or JOBS))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        rows = [
            row | {"faults": faults(row)} for found in pool.map(compile_job, *zip(*work, strict=True)) for row in found
        ]
    for row in rows:
        counts = " ".join(f"{key}={value}" for key, value in list(row.items())[3:] if value)
        print(f"sm_{row['arch']:<4}{row['job']:<15}{row['kernel']:<27}{counts}")
    if out:
        out.write_text(json.dumps(rows, indent=1))
    sys.exit(any(row["faults"] for row in rows))


if __name__ == "__main__":
    typer.run(main)
