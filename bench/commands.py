"""Each command's time and peak memory at three sizes, beside its floor: python -m bench.commands --help.

This process stays without torch until the end, since Linux counts its memory as a child's first peak.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer

from bench.floors import WINDOW

ROOT = Path(__file__).parents[1]


class Case(NamedTuple):
    command: str  # {} is a size
    floor: str
    sizes: tuple[int, ...] = (1,)
    unit: str = ""


STEPS, WINDOWS = (1, 10, 100), (20, 600, 6000)
SYNTH = f"synth --classes BPSK,GFSK --snr 5 --length {WINDOW}"
CASES = {
    "help": Case("--help", "nothing"),
    "inspect": Case("inspect files-{}", "read", (1, 300, 3000), "files"),
    "synth": Case(SYNTH + " --count {half} --out new", "generate", (20, 6000, 60_000), "examples"),
    "pretrain": Case("pretrain long-6000.cs16 --out new --set train.steps={}", "step", STEPS, "steps"),
    "report": Case("report run", "start"),
    "replay": Case("replay diverged", "step"),
    "doctor": Case("doctor --config mini", "step"),
    "finetune": Case("finetune run labelled-20 --out new --set train.steps={}", "learn", STEPS, "steps"),
    "train-classifier": Case(
        "train-classifier cldnn labelled-20 --out new --set train.steps={}", "cldnn", STEPS, "steps"
    ),
    "evaluate": Case("evaluate model.safetensors labelled-{} --out new", "infer", WINDOWS, "windows"),
    "predict": Case("predict model.safetensors long-{}.cs16 --out new", "infer", WINDOWS, "windows"),
    "embed": Case(f"embed run long-{{}}.cs16 --window {WINDOW} --out new", "infer", WINDOWS, "windows"),
    "export": Case("export model.safetensors --out new", "start"),
}


def run(arguments: str, folder: Path, fails: bool = False) -> dict[str, float]:
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")])}
    command, started = [sys.executable, "-m", *shlex.split(arguments)], time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if bool(status) != fails:
        raise SystemExit(f"{arguments} ended with status {status}")
    return {"seconds": time.perf_counter() - started, "megabytes": usage.ru_maxrss * 1024 / 1e6}


def write_inputs(folder: Path) -> None:
    noise = np.random.default_rng(0).integers(-999, 999, 2 * WINDOW * max(WINDOWS), "<i2")
    metadata = {"global": {"core:datatype": "ci16_le", "core:version": "1.2.0"}, "captures": [], "annotations": []}
    for count in CASES["inspect"].sizes:
        (folder / f"files-{count}").mkdir()
        for stem in (folder / f"files-{count}" / str(number) for number in range(count)):
            noise[:40_000].tofile(stem.with_suffix(".sigmf-data"))
            stem.with_suffix(".sigmf-meta").write_text(json.dumps(metadata))
    for count in WINDOWS:
        noise[: 2 * WINDOW * count].tofile(folder / f"long-{count}.cs16")
        run(f"rffm {SYNTH} --count {count // 2} --out labelled-{count}", folder)
    run("rffm pretrain --out run --set train.steps=2", folder)
    run("rffm pretrain --out diverged --set optimizer.learning_rate=1e30", folder, fails=True)
    run("rffm finetune run labelled-20 --out model.safetensors --set train.steps=2", folder)
    run("rffm train-classifier cldnn labelled-20 --out cldnn.safetensors --set train.steps=2", folder)


def main(
    names: Annotated[list[str] | None, typer.Argument(help=", ".join(CASES))] = None,
    out: Annotated[Path | None, typer.Option(help="A JSON file for the results.")] = None,
) -> None:
    """Run each command once at each size, on `mini`, and then its floor from bench/floors.py."""
    results = []
    with tempfile.TemporaryDirectory() as temporary:
        write_inputs(folder := Path(temporary))
        for name in names or CASES:
            for size in (case := CASES[name]).sizes:
                command = case.command.format(size, half=size // 2).replace("--out new", f"--out {name}-{size}")
                ours, floor = run(f"rffm {command}", folder), run(f"bench.floors {case.floor} {size}", folder)
                results.append({"command": name, "size": size, "unit": case.unit, "rffm": ours, "floor": floor})
                figures = ("{seconds:6.2f} s {megabytes:6,.0f} MB".format(**side) for side in (ours, floor))
                print(f"{name:<17}{size:>7,} {case.unit:<9}", " beside ".join(figures), flush=True)

    from bench.harness import CPU, save

    save(out, CPU, results)


if __name__ == "__main__":
    typer.run(main)
