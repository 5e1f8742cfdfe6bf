"""A run that is killed again and again against an unbroken one, on a CPU: python -m bench.kills --help."""

import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

import rffm
from rffm.checkpoint import checkpoint_path, checkpoints, step_of
from rffm.files import PARTIAL
from rffm.pretrain import pretrain
from rffm.pretrain.metrics import read_metrics

STEPS_A_KILL = 40
SMALL = [
    *("device=cpu", "model.layers=2", "model.width=64", "model.feed_forward=128", "data.batch_size=4"),
    *("data.patches=16", "train.log_every=1", "train.checkpoint_every=5", "train.validate_every=12"),
    "train.validation_batches=1",
]


def forks() -> multiprocessing.context.ForkServerContext:
    """Its processes are forked from one that has done the imports and nothing else, and so start at once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["rffm.pretrain", "rffm.cli", "torch._dynamo"])
    return context


def kill_once(config: rffm.Config, run: Path, data: list[Path], moment: str, chance: random.Random) -> bool:
    """Start the run, and SIGKILL it as it starts, as it trains or as it saves. Returns whether it was still going."""
    saved = max(map(step_of, checkpoints(run)), default=0)
    process = forks().Process(target=pretrain, args=(config, run, data, True))
    process.start()

    def wait_for(condition: Callable[[], object]) -> None:
        while process.is_alive() and not condition():
            time.sleep(0.0002)

    def saving() -> bool:
        return any(run.glob(f"checkpoints/*{PARTIAL}"))

    if moment != "start":
        wait_for(lambda: any(step_of(path) > saved for path in checkpoints(run)))
    while moment == "save" and process.is_alive():  # freeze it, to be sure that the save is still under way
        wait_for(saving)
        if process.is_alive():
            os.kill(process.pid, signal.SIGSTOP)
            time.sleep(0.01)
            if saving():
                break
            os.kill(process.pid, signal.SIGCONT)
    time.sleep(chance.uniform(0, 0.3 if moment == "start" else 0.03))
    process.kill()
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        raise RuntimeError(f"the run ended with status {process.exitcode}")
    return process.exitcode != 0


def compare(config: rffm.Config, folder: Path, data: list[Path], kills: int, seed: int) -> dict[str, object]:
    broken, unbroken, chance, landed, torn = folder / "broken", folder / "unbroken", random.Random(seed), 0, set()
    for number in range(kills):
        landed += kill_once(config, broken, data, ("save", "training", "start")[number % 3], chance)
        torn.update(broken.glob(f"checkpoints/*{PARTIAL}"))  # each save has a name of its own
    for run in broken, unbroken:
        (process := forks().Process(target=pretrain, args=(config, run, data, True))).start()
        process.join()
    last = [checkpoint_path(run, config.train.steps).read_bytes() for run in (broken, unbroken)]
    rows = [
        [(x["step"], x.get("loss"), x.get("validation_loss")) for x in read_metrics(run)] for run in (broken, unbroken)
    ]
    return {"kills": landed, "in_saves": len(torn), "same_bits": last[0] == last[1], "same_metrics": rows[0] == rows[1]}


def main(
    data: Annotated[list[Path] | None, typer.Argument(help="Recordings. With none, signals are generated.")] = None,
    kills: int = 50,
    seed: Annotated[int, typer.Option(help="For the moments of the kills.")] = 0,
) -> None:
    """Fail unless every kill lands, and both runs end with the same checkpoint and the same losses."""
    config = rffm.load_config("mini", [*SMALL, f"train.steps={kills * STEPS_A_KILL}"])
    with tempfile.TemporaryDirectory() as folder:
        found = compare(config, Path(folder), data or [], kills, seed)
    print(found)
    raise typer.Exit(not (found["kills"] == kills and found["same_bits"] and found["same_metrics"]))


if __name__ == "__main__":
    typer.run(main)
