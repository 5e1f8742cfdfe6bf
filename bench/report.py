"""Everything to learn from a GPU, most important first, into one file: make gpu-report.

It needs no network. Each command is a process of its own with a deadline, and the file is written after each, so a
crash or a hang costs only its own results. With no GPU it rehearses the same commands at toy size.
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
TOY = " ".join(
    f"--set={x}"
    for x in ["model.layers=1", "model.width=32", "model.feed_forward=32", "model.head_width=32", "data.patches=8"]
)


class Section(NamedTuple):
    warm: list[str]  # run side by side and untimed, to fill the compilers' caches
    timed: list[str]  # run one after another; {out} is a JSON file to collect


def step_section(workloads: list[str], peers: list[str], options: str, together: int = 4) -> Section:
    """Peers compile side by side. Ours does so alone, since it times its candidates as it goes.

    At most `together` peers share the GPU's memory with ours.
    """
    compiled = [peer for peer in peers if "compiled" in peer]
    runs = [" --run=".join(["--run=rffm", *peers[i : i + together]]) for i in range(0, len(peers), together)]
    return Section(
        [f"-m bench.step {workload} --run={peer} --seconds=0 {options}" for workload in workloads for peer in compiled],
        [
            f"-m bench.step {workload} {run} --seconds=3 {options} --out={{out}}"
            for workload in workloads
            for run in runs
        ],
    )


def sections(device: torch.device) -> dict[str, Section]:
    one_step = "--set=train.steps=1 --set=data.validation_share=0"
    workers = min(12, os.cpu_count() or 1)
    if device.type == "cuda":
        arch = "".join(map(str, torch.cuda.get_device_capability(device)))
        warm, size, selection = (
            [f"-m bench.gpu_code --arch={arch}"],
            "",
            "triton or fused or candidate or test_autotune",
        )
        few, peers = "--set=data.batch_size=32", ["eager", "compiled", "compiled+graphs"]
        peers += ["liger"] if importlib.util.find_spec("liger_kernel") else []
        main, masks = ["small:256x256", "small:64x1024"], ["small:256x256:no-metadata", "small:256x256:ragged"]
        short, base, ops = ["small:16x256", "mini:32x64"], "base:8x1024", ""
    else:
        warm, size, selection = [], f"{TOY} --set=precision=bf16", "triton and test_equals_float64 and one-bfloat16"
        few, peers = "--set=data.batch_size=2 --steps=4", ["eager", "compiled"]
        main, masks = ["small:2x8"], ["small:2x8:no-metadata", "small:2x8:ragged"]
        short, base, ops = ["mini:1x8"], "base:1x8", "--set=data.batch_size=2 --seconds=0"
    return {
        "tests": Section(warm, [f"-m pytest -q --tb=short -n {workers} -k '{selection}'", f"-m rffm doctor {size}"]),
        "training": Section([], [f"-m bench.training {few} {size} --out={{out}}"]),
        "step": step_section(main, peers, size),
        "ops": Section([], [f"-m bench.ops {ops} {size} --out={{out}}"]),
        "profile": Section([], [f"-m bench.profile {workload} {size} --out={{out}}" for workload in main]),
        "start": Section([], [f"-m rffm pretrain --config=small {one_step} {size} --out={{out}}.run"] * 2),
        "masks": step_section(masks, peers, size),
        "short": step_section(short, peers, size),
        "base": step_section([base], peers, size, together=2),
    }


def run(command: str, deadline: float) -> dict[str, Any]:
    """One Python command: its status, the end of its output, and whatever results it had written."""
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
    report, passed = {"machine": machine(device), "rehearsal": device.type != "cuda", "sections": {}}, True
    if path.exists():
        if (earlier := json.loads(path.read_text()))["machine"] != report["machine"]:
            sys.exit(f"{path} is from another machine or other versions; give another --out")
        report = earlier
    path.parent.mkdir(parents=True, exist_ok=True)
    for name, section in plan.items():
        deadline, report["sections"][name] = time.monotonic() + seconds, []
        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:  # four peers' activations fit in 80 GB
            pool.map(run, section.warm, [deadline - seconds * 0.6] * len(section.warm))
        for command in section.timed:
            report["sections"][name].append(found := run(command, deadline))
            path.write_text(json.dumps(report, indent=1) + "\n")
            passed &= found["status"] == "passed"
            print(f"== {name}: {found['status']} in {found['seconds']} s", *found["output"][-25:], sep="\n", flush=True)
    return passed


def main(
    names: Annotated[
        list[str] | None, typer.Argument(help="tests, training, step, ops, profile, start, masks, short or base.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="By default bench/results/CARD.json.")] = None,
) -> None:
    """Run the sections that are named, or all of them. Each ends within nine minutes."""
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        sys.exit(f"Install these first, from wheels where there is no network: {', '.join(missing)}")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    plan, card = sections(device), machine(device)["device"].lower().replace(" ", "-")
    if unknown := set(names or []) - plan.keys():
        raise typer.BadParameter(f"no such section: {', '.join(unknown)}")
    path = out or ROOT / (f"bench/results/{card}.json" if device.type == "cuda" else "runs/gpu-report-rehearsal.json")
    passed = write_report({name: plan[name] for name in names or plan}, path, device)
    print(f"Results are in {path}")
    raise typer.Exit(not passed)


if __name__ == "__main__":
    typer.run(main)
