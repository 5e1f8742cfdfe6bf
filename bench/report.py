"""Everything to learn from a GPU, most important first, into one file: make gpu-report.

It needs no network. Each command is a process of its own with a deadline, and the file is written after each, so a
crash or a hang costs only its own results. With no GPU it rehearses the same commands on the mock CUDA runtime, with
one layer: their times then mean nothing.
"""

import importlib.util
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer

from bench.harness import machine

SECTION_SECONDS = 510
NEEDED = ("pydantic", "lazy_loader", "safetensors", "transformers", "pytest", "xdist", "hypothesis")
ROOT = Path(__file__).parents[1]
REHEARSAL = "MOCK_CUDA_CARD" in os.environ


class Section(NamedTuple):
    warm: list[str]  # run side by side and untimed, to fill the compilers' caches
    timed: list[str]  # run one after another; {out} is a JSON file to collect


def step_section(workloads: list[str], baselines: list[str], options: str, together: int = 4) -> Section:
    """The baselines compile side by side. Our step does so alone, since it autotunes as it goes.

    At most `together` baselines share the GPU's memory with ours.
    """
    compiled = [name for name in baselines if "compiled" in name]
    groups = (baselines[first : first + together] for first in range(0, len(baselines), together))
    runs = [" --run=".join(["--run=rffm", *group]) for group in groups]
    return Section(
        [f"-m bench.step {workload} --run={name} --seconds=0 {options}" for workload in workloads for name in compiled],
        [
            f"-m bench.step {workload} {run} --seconds={0 if REHEARSAL else 3} {options} --out={{out}}"
            for workload in workloads
            for run in runs
        ],
    )


def sections(device: torch.device, data: Path | None) -> dict[str, Section]:
    arch = "".join(map(str, torch.cuda.get_device_capability(device)))
    warm, tests = [f"-m bench.gpu_code --arch={arch}"], f"-n {min(12, os.cpu_count() or 1)}"
    size, steps, brief = "", "--steps=200", ""
    if REHEARSAL:  # the tests compare values, and the mock computes none
        warm, tests, size, steps, brief = [], "--collect-only", "--set=model.layers=1", "--steps=10", "--seconds=0"
    baselines = ["eager", "compiled", "compiled+graphs", *["liger"] * bool(importlib.util.find_spec("liger_kernel"))]
    main, one_step = ["small:256x256", "small:64x1024"], "--set=train.steps=1 --set=data.validation_share=0"
    recordings = shlex.quote(f"--data={data.resolve()}") if data else ""

    def jobs(names: str) -> Section:
        return Section([], [f"-m bench.jobs {names} {steps} {recordings} {size} --out={{out}}"])

    selection = "triton or fused or candidate or test_autotune"
    return {
        "tests": Section(warm, [f"-m pytest -q --tb=short {tests} -k '{selection}'", f"-m rffm doctor {size}"]),
        "training": Section([], [f"-m bench.training --set=data.batch_size=32 {steps} {size} --out={{out}}"]),
        "step": step_section(main, baselines, size),
        "pretrain": jobs("recordings generated"),
        "apply": jobs("finetune embed"),
        "ops": Section([], [f"-m bench.ops {brief} {size} --out={{out}}"]),
        "profile": Section([], [f"-m bench.profile {workload} {size} --out={{out}}" for workload in main]),
        "start": Section([], [f"-m rffm pretrain --config=small {one_step} {size} --out={{out}}.run"] * 2),
        "masks": step_section(["small:256x256:no-metadata", "small:256x256:ragged"], baselines, size),
        "short": step_section(["small:16x256", "mini:32x64"], baselines, size),
        "base": step_section(["base:8x1024"], baselines, size, together=2),
    }


def run(command: str, deadline: float) -> dict[str, Any]:
    """Run one Python command. Return its status, the end of its output, and whatever results it had written."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        out, log = Path(folder, "out.json"), Path(folder, "log")
        arguments = [sys.executable, "-u", *(word.replace("{out}", str(out)) for word in shlex.split(command))]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([".", "kernels", os.environ.get("PYTHONPATH", "")])}
        with log.open("wb") as file:
            child = subprocess.Popen(
                arguments, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True
            )
        try:
            status = "passed" if child.wait(max(0, deadline - started)) == 0 else "failed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # with its workers, which would hold on to the GPU
        found = {"command": command, "status": status, "seconds": round(time.monotonic() - started, 1)}
        with suppress(OSError, ValueError):
            found["results"] = json.loads(out.read_text())["results"]
        return found | {"output": log.read_text(errors="replace").replace(str(ROOT), ".").splitlines()[-150:]}


def write_report(plan: dict[str, Section], path: Path, device: torch.device, seconds: float = SECTION_SECONDS) -> bool:
    """Sections that are already in the file stay, if they are from this machine. Returns whether all passed."""
    report, passed = {"machine": machine(device), "rehearsal": REHEARSAL, "sections": {}}, True
    if path.exists():
        if (earlier := json.loads(path.read_text()))["machine"] != report["machine"]:
            sys.exit(f"{path} is from another machine or other versions; give another --out")
        report = earlier
    path.parent.mkdir(parents=True, exist_ok=True)
    for name, section in plan.items():
        deadline, report["sections"][name] = time.monotonic() + seconds, []
        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:  # four baselines' activations fit in 80 GB
            pool.map(run, section.warm, [deadline - seconds * 0.6] * len(section.warm))
        for command in section.timed:
            report["sections"][name].append(found := run(command, deadline))
            path.write_text(json.dumps(report, indent=1) + "\n")
            passed &= found["status"] == "passed"
            print(f"== {name}: {found['status']} in {found['seconds']} s", *found["output"][-25:], sep="\n", flush=True)
    return passed


def main(
    names: Annotated[
        list[str] | None,
        typer.Argument(help="tests, training, step, pretrain, apply, ops, profile, start, masks, short or base."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="By default bench/results/CARD.json.")] = None,
    data: Annotated[Path | None, typer.Option(help="Class folders of recordings. By default it writes some.")] = None,
) -> None:
    """Run the sections that are named, or all of them. Each ends within nine minutes."""
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        sys.exit(f"Install these first, from wheels where there is no network: {', '.join(missing)}")
    if not torch.cuda.is_available():
        print("There is no GPU, so this is a rehearsal on the mock CUDA runtime", flush=True)
        on_mock = ["-m", "bench.mock_cuda", "--no-autotune", "--no-summary", "-m", "bench.report", *sys.argv[1:]]
        os.execv(sys.executable, [sys.executable, *on_mock])
    device = torch.device("cuda")
    plan, card = sections(device, data), machine(device)["device"].lower().replace(" ", "-")
    if unknown := set(names or []) - plan.keys():
        raise typer.BadParameter(f"no such section: {', '.join(unknown)}")
    path = out or ROOT / ("runs/gpu-report-rehearsal.json" if REHEARSAL else f"bench/results/{card}.json")
    passed = write_report({name: plan[name] for name in names or plan}, path, device)
    print(f"Results are in {path}")
    raise typer.Exit(not passed)


if __name__ == "__main__":
    typer.run(main)
