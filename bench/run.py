"""A whole run against the bare step, and its memory over many steps: python -m bench.run --help."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated
from unittest import mock

import torch
import typer

import rffm
from bench.harness import save
from bench.loading import private_megabytes
from rffm.data import open_data
from rffm.data.batches import MOST_STEPS_AT_ONCE
from rffm.pretrain import pretrain
from rffm.pretrain.trainer import Trainer
from rffm.runtime import Runtime

TURN = MOST_STEPS_AT_ONCE  # steps, so that every turn has its share of making batches
LEAST_SHARE, MOST_GROWTH_MB = 0.95, 8

Data = Annotated[list[Path] | None, typer.Argument(help="Recordings. With none, signals are generated.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", help="As for rffm pretrain.")]
Out = Annotated[Path | None, typer.Option(help="A JSON file for the results.")]
app = typer.Typer(add_completion=False)


def run_with(config: rffm.Config, data: list[Path], after_step: Callable[[int], None]) -> None:
    """The real run, with a call after each of its steps."""
    collect = Trainer.collect

    def watched(trainer: Trainer) -> rffm.StepResult:
        result = collect(trainer)
        after_step(trainer.done)
        return result

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Trainer, "collect", watched):
        pretrain(config, folder, data, quiet=True)


def throughput(config: rffm.Config, data: list[Path]) -> dict[str, float]:
    """The run pauses every few steps, while a second model takes as many bare steps on the same batches, ready-made.

    The run's time is all the rest, from its first turn to its return: data, metrics, validation and checkpoints.
    """
    step, training = rffm.build_step(rffm.build_task(config), config), open_data(data, config)[0]
    bare, whole, tokens, resumed = [], [], [], 0.0

    def now() -> float:
        """Return the time once the device has finished: the run has its next step in the queue."""
        torch.get_device_module(step.runtime.device).synchronize()
        return time.perf_counter()

    def take_turn(done: int) -> None:
        nonlocal resumed
        if done % TURN:
            return
        whole.append(now() - resumed)
        batches = [training.at(number, step.runtime.device) for number in range(done - TURN + 1, done + 1)]
        tokens.append(sum(batch.valid_tokens for batch in batches))
        started = now()
        for batch in batches:
            step(batch)
        resumed = now()
        bare.append(resumed - started)

    run_with(config, data, take_turn)
    ours, theirs = sum(whole[1:]) + time.perf_counter() - resumed, sum(bare[1:])  # the first turns warm up
    return {
        "run_tokens_per_second": sum(tokens[1:]) / ours,
        "bare_tokens_per_second": sum(tokens[1:]) / theirs,
        "share": theirs / ours,
        "median_turn_share": statistics.median(x / y for x, y in zip(bare[1:], whole[1:], strict=True)),
    }


def megabytes(config: rffm.Config, data: list[Path]) -> list[float]:
    """The median private memory in each tenth of the run."""
    readings = [0.0] * config.train.steps

    def read(done: int) -> None:
        readings[done - 1] = round(private_megabytes(), 1)

    run_with(config, data, read)
    return [statistics.median(readings[i * len(readings) // 10 : (i + 1) * len(readings) // 10]) for i in range(10)]


@app.command()
def speed(
    data: Data = None, preset: str = "mini", steps: int = 1000, overrides: Overrides = None, out: Out = None
) -> None:
    """Fail if the run has under 95% of the bare step's tokens a second."""
    config = rffm.load_config(preset, [f"train.steps={max(2, steps // TURN) * TURN}", *(overrides or [])])
    results = throughput(config, data or [])
    print(", ".join(f"{name} {value:.5g}" for name, value in results.items()))
    save(out, Runtime.of(config).device, results)
    raise typer.Exit(results["share"] < LEAST_SHARE)


@app.command()
def memory(
    data: Data = None, preset: str = "mini", steps: int = 5000, overrides: Overrides = None, out: Out = None
) -> None:
    """Fail if the host's memory grows after the first third, in which the run has validated and saved. Linux only."""
    config = rffm.load_config(preset, [f"train.steps={steps}", *(overrides or [])])
    tenths = megabytes(config, data or [])
    growth = max(tenths[3:]) - tenths[3]
    print(f"MB in each tenth: {', '.join(f'{x:.0f}' for x in tenths)}; growth {growth:.1f} MB")
    save(out, Runtime.of(config).device, {"megabytes": tenths, "growth": growth})
    raise typer.Exit(growth > MOST_GROWTH_MB)


if __name__ == "__main__":
    app()
