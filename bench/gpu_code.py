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
from rffm_kernels import prepare_patches
from rffm_kernels.autotune import search_space
from rffm_kernels.equivalence import results
from rffm_kernels.table import OPS, Draw
from rffm_kernels.triton.tiles import KERNELS
from rffm_kernels.variants import Problem, Variant

JOBS = [*(f"{preset}:{part}" for preset in ("small", "base") for part in ("fused", "unfused", "tiles")), "table:dtypes"]
AWKWARD_CASES = [(torch.float16, "odd"), (torch.float32, "one"), (torch.float32, "width 128")]


def launch(arch: int, job: str) -> None:
    """Make a job's launches.

    `fused` and `unfused` are a preset's step, `tiles` all its autotuning candidates, `tma` one persistent candidate of
    each GEMM, and `dtypes` the table's awkward cases in the dtypes that no step has.
    """
    preset, part = job.split(":")
    allow_triton(fused=part != "unfused")
    if part in ("fused", "unfused"):
        dry_step(preset, layers=2, batch_size=1)()
        stored = torch.zeros(1, 2, sizes_of(rffm.load_config(preset)).patch_elements, dtype=torch.int8)
        prepare_patches(stored, torch.zeros(1, dtype=torch.int64), True, True, stored.bool(), "triton")
    elif part in ("tiles", "tma"):
        sizes = sizes_of(rffm.load_config(preset))._replace(spare_memory=1)
        for op in map(OPS.get, KERNELS):
            problem = Problem(op.name, torch.device("cpu"), torch.bfloat16, sizes)
            variants = [variant for variant in search_space(problem, arch >= 90, False) if variant.tiles]
            if part == "tma":
                tiles = tuple({kernel: t for v in variants for kernel, t in v.tiles if t.persistent}.items())
                variants = [Variant("triton", saves_gate_up=True, tiles=tiles)] if tiles else []
            for variant in variants:
                results(op, op.arguments(Draw(torch.bfloat16, "cpu"), *op.case(sizes, [16], 0)), variant)
    else:
        for op, (dtype, name) in itertools.product(OPS.values(), AWKWARD_CASES):
            fused_on_gpus = dtype != torch.float32 or not op.name.endswith("_block")
            if name in op.cases and fused_on_gpus and not op.cpp_only:
                results(op, op.arguments(Draw(dtype, "cpu"), *op.cases[name]), "triton")


def compile_job(arch: int, job: str) -> list[dict[str, Any]]:
    torch.set_num_threads(1)
    stand_in = StandInDriver(arch)
    launch(arch, job)
    return [{"arch": arch, "job": job, **resources(meta)} for meta in stand_in.kernels.values()]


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
