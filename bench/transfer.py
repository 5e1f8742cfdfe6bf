"""Whether pretraining pays: python -m bench.transfer --help."""

import itertools
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import typer

import rffm
from bench.harness import CPU, save
from bench.tasks import Devices, Modulations, nearest_spectrum
from rffm.apply import Classifier, finetune, train_classifier
from rffm.apply.recipe import FEWEST_STEPS
from rffm.data import Dataset
from rffm.nn.eval import evaluate
from rffm.pretrain import pretrain
from rffm.report.classifier import draw_accuracy

Task = Devices | Modulations
Method = Callable[[Dataset, int], Classifier]  # from labelled windows and a number of steps
Row = dict[str, Any]
OURS, NEIGHBOUR = "pretrained, fine-tuned", "nearest spectrum"


def methods(task: Task, seed: int, run: Path, untrained: Path) -> dict[str, Method]:
    """All with the commands' defaults, except that no label is held out."""
    settings = rffm.load_config("mini", [f"seed={seed}", "train.steps=1", "optimizer.learning_rate=0"])
    pretrain(settings, untrained, quiet=True)

    def method(train: Callable[..., Classifier], start: Path | str, *more: str) -> Method:
        common = [f"seed={seed}", "data.validation_share=0", *more]
        return lambda data, steps: train(start, (data, task.encoder), None, [*common, f"train.steps={steps}"], True)

    return {
        OURS: method(finetune, run),
        "pretrained, frozen": method(finetune, run, "model.freeze=true"),
        "from scratch": method(finetune, untrained),
        "CNN": method(train_classifier, "cnn"),
        "CLDNN": method(train_classifier, "cldnn"),
    }


def steps_in_equal_time(found: dict[str, Method], data: Dataset, steps: int) -> dict[str, int]:
    """For each method, as many as take the processor time of `steps` steps of fine-tuning, less what a start costs."""
    times: dict[tuple[str, int], float] = {}
    for _, name, count in itertools.product(range(2), found, (2, 14)):
        started = time.process_time()
        found[name](data, count)
        times[name, count] = min(time.process_time() - started, times.get((name, count), math.inf))
    seconds = {name: times[name, 14] - times[name, 2] for name in found}
    return {name: round(steps * seconds[OURS] / seconds[name]) for name in found} | {"from scratch": steps}


def compare(task: Task, run: Path, seeds: int, counts: list[int], steps: int, only: list[str]) -> Iterator[Row]:
    """A seed draws the labelled and the test windows, any new weights, and the augmentation."""
    budget: dict[str, int] = {}
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as untrained:
            found, test = methods(task, seed, run, Path(untrained)), task.test(seed)
            found = {name: method for name, method in found.items() if name in (OURS, *(only or found))}
            budget = budget or steps_in_equal_time(found, task.labelled(counts[0], seed), steps)
            for count, name in itertools.product(counts, [*found, NEIGHBOUR]):
                data, started = task.labelled(count, seed), time.process_time()
                classifier = found[name](data, budget[name]) if name in found else None
                row = {"method": name, "labels": count, "seed": seed, "steps": budget.get(name, 0)}
                row["processor_seconds"] = round(time.process_time() - started, 1)
                if classifier:
                    right = evaluate(classifier, test, task.encoder).ranks == 0
                else:
                    right = nearest_spectrum(data, test, task.encoder)
                row["accuracy"] = float(right.mean())
                print(*(f"{key} {value}" for key, value in row.items()), sep=", ", flush=True)
                yield row | {"by": pd.Series(right).groupby(test.df[task.column].to_numpy()).mean().to_dict()}


def main(
    devices: Annotated[Path | None, typer.Argument(help="A folder of captures for each transmitter.")] = None,
    modulations: Annotated[bool, typer.Option(help="The task on generated signals.")] = True,
    seeds: int = 3,
    labels: Annotated[list[int] | None, typer.Option(help="Labelled windows a class; by default 10 and 100.")] = None,
    steps: Annotated[int, typer.Option(help="Of fine-tuning. The others get as much time.")] = FEWEST_STEPS,
    only: Annotated[
        list[str] | None, typer.Option("--against", help="A method to compare with; by default all.")
    ] = None,
    runs: Annotated[Path, typer.Option(help="Where each task's pretraining is kept, and reused.")] = Path(
        "runs/transfer"
    ),
    validation: Annotated[bool, typer.Option(help="Score on validation data, to choose settings.")] = False,
    overrides: Annotated[list[str] | None, typer.Option("--set", help="For pretraining.")] = None,
    out: Annotated[Path | None, typer.Option(help="A JSON file for the results.")] = None,
    picture: Annotated[Path | None, typer.Option(help="A PNG of the modulations' accuracy by SNR.")] = None,
) -> None:
    """Pretrain `mini`, and compare six ways to a classifier with the same labels, augmentation and time."""
    tasks: dict[str, Task] = {"devices": Devices(devices, validation)} if devices else {}
    tasks |= {"modulations": Modulations(validation)} if modulations else {}
    counts, results = labels or [10, 100], {}
    for name, task in tasks.items():
        run = runs / (f"{name}-validation" if validation else name)
        pretrain(rffm.load_config("mini", overrides or []), run, task.unlabelled, quiet=True)
        for row in compare(task, run, seeds, counts, steps, only or []):
            results.setdefault(name, []).append(row)
            save(out, CPU, results)
        table = pd.DataFrame(results[name])
        summary = table.pivot_table("accuracy", "method", "labels", ["mean", "min", "max"], sort=False)
        print(f"\n{name}\n{(100 * summary).round(1)}\n", flush=True)
        if picture and name == "modulations":
            most = table[table["labels"] == max(counts)].groupby("method", sort=False)["by"]
            curves = {method: pd.DataFrame(list(rows)).mean() for method, rows in most}
            draw_accuracy({method: ([*x.index], [*x]) for method, x in curves.items()}, "SNR", picture)


if __name__ == "__main__":
    typer.run(main)
