"""The default path's loss curve against the float32 reference's, from one seed: python -m bench.training --help."""

import time
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch._dynamo.utils import counters

import rffm
from bench.harness import save
from rffm.data import open_data
from rffm.pretrain.trainer import learning_rate_factor
from rffm.runtime import Runtime

WINDOW = 20  # steps to average over: single losses part ways as any rounding grows
MOST_APART = 0.03


def curve(config: rffm.Config) -> tuple[list[float], float]:
    """The losses, and the seconds from building the model to the end of the first step."""
    started, batches = time.perf_counter(), open_data([], config)[0]
    step, losses = rffm.build_step(rffm.build_task(config), config), []
    for number in range(1, config.train.steps + 1):
        step.optimizer.param_groups[0]["lr"] = config.optimizer.learning_rate * learning_rate_factor(
            number, config.train
        )
        losses.append(step(batches.at(number)).loss)
        if number == 1:
            first = time.perf_counter() - started
    if step.runtime.compile != Runtime.of(config).compile:
        raise RuntimeError("the step fell back to running uncompiled")
    return losses, first


def main(
    preset: str = "small",
    steps: int = 200,
    overrides: Annotated[list[str] | None, typer.Option("--set", help="As for rffm pretrain.")] = None,
    out: Annotated[Path | None, typer.Option(help="A JSON file for the results.")] = None,
) -> None:
    """Train twice on generated signals, and fail if the smoothed curves part."""
    schedule = [f"train.steps={steps}", f"train.warmup_steps={steps // 2}", "optimizer.learning_rate=3e-4"]
    config = rffm.load_config(preset, [*schedule, *(overrides or [])])
    ours, first = curve(config)
    reference, _ = curve(config.model_copy(update={"backend": "reference", "precision": "float32", "compile": False}))
    smooth = torch.tensor([ours, reference]).unfold(1, min(WINDOW, steps), 1).mean(-1)
    apart = float((smooth[0] / smooth[1] - 1).abs().max())
    results = {
        "most_apart": apart,
        "seconds_to_first_step": first,
        "cuda_graph_skips": counters["inductor"]["cudagraph_skips"],
    }
    print(results, f"last losses {ours[-1]:.4f} and {reference[-1]:.4f}")
    save(out, Runtime.of(config).device, results | {"ours": ours, "reference": reference})
    raise typer.Exit(not apart <= MOST_APART or bool(results["cuda_graph_skips"]))


if __name__ == "__main__":
    typer.run(main)
