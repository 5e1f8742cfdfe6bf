"""Whether pretraining pays: python -m bench.transfer --help."""

import itertools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import typer
from matplotlib.figure import Figure

from bench.harness import CPU, save
from bench.tasks import Devices, Modulations, nearest_spectrum
from rffm.apply import Classifier, finetune, train_classifier
from rffm.checkpoint import continued_config
from rffm.pretrain import pretrain

Task = Devices | Modulations
Row = dict[str, Any]
NEIGHBOUR = "nearest spectrum"
METHODS: dict[str, tuple[Callable[..., Classifier], str | None, str]] = {
    "frozen": (finetune, None, "model.freeze=true"),
    "fine-tuned": (finetune, None, "model.freeze=false"),
    "from scratch": (finetune, None, "model.pretrained=false"),
    "CLDNN": (train_classifier, "cldnn", "model.freeze=false"),
    "CNN": (train_classifier, "cnn", "model.freeze=false"),
}
STEPS = {"from scratch": 280, "CLDNN": 220, "CNN": 90}  # in about the processor time of a default fine-tuning
ADAPTED = "runs/adapted"
LABELS = {"devices": [1, 3, 10], "modulations": [10, 100]}


def measure(method: str, run: str, task: Task, count: int, seed: int) -> Row:
    """Train with the command's defaults, except that no label is held out, and score the test windows."""
    data, test, started = task.labelled(count, seed), task.test(seed), time.process_time()
    if method == NEIGHBOUR:
        right, spent = nearest_spectrum(data, test, task.encoder), time.process_time() - started
    else:
        train, architecture, setting = METHODS[method]
        settings = [f"seed={seed}", "data.validation_share=0", f"train.steps={STEPS.get(method, 'auto')}", setting]
        classifier = train(architecture or run, (data, task.encoder), None, settings, True)
        spent = time.process_time() - started
        right = classifier.outputs(test.signals(slice(None))).argmax(1).numpy() == test.labels(task.encoder)
    scores = {"processor_seconds": round(spent, 1), "accuracy": round(float(right.mean()), 4)}
    return {"method": method, "labels": count, "seed": seed, **scores}


def draw(results: dict[str, list[Row]], out: Path) -> None:
    """Draw each task's accuracy against the labels: the mean over the seeds, in their range."""
    figure = Figure(figsize=(5 * len(results), 4), layout="constrained")
    for axes, (name, rows) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        table = pd.DataFrame(rows)
        for method, own in table.groupby("method", sort=False):
            percent = 100 * own.groupby("labels")["accuracy"].agg(["mean", "min", "max"])
            color = f"C{[*METHODS, NEIGHBOUR].index(method)}"
            axes.plot(percent["mean"], "o-", color=color, label=method)
            axes.fill_between(percent.index, percent["min"], percent["max"], color=color, alpha=0.15, linewidth=0)
        axes.set(title=name.capitalize(), xlabel="Labelled windows a class", ylabel="Accuracy (%)", xscale="log")
        axes.set_xticks(counts := sorted(set(table["labels"])), counts)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(out, dpi=100)


def main(
    devices: Annotated[Path | None, typer.Argument(help="A folder of captures for each transmitter.")] = None,
    modulations: Annotated[bool, typer.Option(help="The task on generated signals.")] = True,
    run: Annotated[str, typer.Option(help="The pretrained weights, which must not have seen a test file.")] = "mini",
    adapt: Annotated[int, typer.Option(help="First pretrain it for these steps on the devices' training files.")] = 0,
    seeds: int = 3,
    labels: Annotated[list[int] | None, typer.Option(help=f"Labelled windows a class; by default {LABELS}.")] = None,
    only: Annotated[list[str] | None, typer.Option("--method", help="By default all.")] = None,
    validation: Annotated[bool, typer.Option(help="Score on validation data, to choose settings.")] = False,
    out: Annotated[Path | None, typer.Option(help="A JSON file for the results. Those in it are kept.")] = None,
    picture: Annotated[Path | None, typer.Option(help="A PNG of accuracy against labels.")] = None,
) -> None:
    """Compare six ways to a classifier, with the same labels and augmentation.

    A seed draws the labelled and the test windows, any new weights, and the augmentation.
    """
    tasks: dict[str, Task] = {"devices": Devices(devices, validation)} if devices else {}
    tasks |= {"modulations": Modulations(validation)} if modulations else {}
    if adapt and devices:
        config = continued_config(run, [f"train.steps={adapt}", "data.validation_share=0"])
        run = str(pretrain(config, ADAPTED, tasks["devices"].unlabelled, quiet=True, start_from=run).checkpoint)
    results: dict[str, list[Row]] = json.loads(out.read_text())["results"] if out and out.exists() else {}
    for name, task in tasks.items():
        rows = results.setdefault(name, [])
        done = {(row["seed"], row["labels"], row["method"]) for row in rows}
        for seed, count, method in itertools.product(
            range(seeds), labels or LABELS[name], only or [*METHODS, NEIGHBOUR]
        ):
            if (seed, count, method) not in done:
                rows.append(measure(method, run, task, count, seed))
                print(*(f"{key} {value}" for key, value in rows[-1].items()), sep=", ", flush=True)
                save(out, CPU, results)
        summary = pd.DataFrame(rows).pivot_table("accuracy", "method", "labels", ["mean", "min", "max"], sort=False)
        print(f"\n{name}\n{(100 * summary).round(1)}\n", flush=True)
    if picture:
        draw(results, picture)


if __name__ == "__main__":
    typer.run(main)
