"""The commands that make and judge classifiers."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from rffm.cli.options import AnyRate, Datatype, Device, ModelArgument, Overrides, Plugins, printable, run_plugins

Labelled = Annotated[
    Path, typer.Argument(metavar="LABELLED", help="A folder of class folders, annotated SigMF, or a RadioML file.")
]
NewModel = Annotated[Path, typer.Option(metavar="MODEL", help="A new file for the classifier.")]


def finetune(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A pretraining run, or one of its checkpoints.")],
    labelled: Labelled,
    out: NewModel,
    overrides: Overrides = None,
    plugins: Plugins = None,
) -> None:
    """Make a classifier from a pretrained model."""
    from rffm.apply import finetune

    run_plugins(plugins)
    finetune(run, labelled, out, overrides or [])


def train_classifier(
    architecture: Annotated[Literal["cnn", "cldnn"], typer.Argument(metavar="{cnn,cldnn}", case_sensitive=False)],
    labelled: Labelled,
    out: NewModel,
    overrides: Overrides = None,
) -> None:
    """Train a convolutional classifier from scratch."""
    from rffm.apply import train_classifier

    train_classifier(architecture, labelled, out, overrides or [])


def evaluate(
    model: ModelArgument,
    labelled: Labelled,
    by: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Such as SNR, the default where it is known, or File.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and draw only with --out.")] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder for the pictures; by default beside MODEL.")
    ] = None,
    labels: Annotated[
        Literal["folders", "annotations"] | None, typer.Option(help="What gives the classes, where there are both.")
    ] = None,
    datatype: Datatype = None,
    any_rate: AnyRate = False,
    device: Device = "auto",
    plugins: Plugins = None,
) -> None:
    """Show a classifier's accuracy overall, by class and by any column, and draw it."""
    from rffm.apply.assessment import assess, draw_assessment
    from rffm.apply.outputs import beside
    from rffm.apply.storing import load_classifier

    run_plugins(plugins)
    result = assess(load_classifier(model, device), labelled, datatype, labels, any_rate)
    columns = list(dict.fromkeys([result.le.label_name, *(by or {"SNR"} & {*result.df.columns})]))
    tables = {column: result.by(column).rename_axis("value").reset_index() for column in columns}
    if as_json:
        overall: dict[str, Any] = {"accuracy": result.accuracy, "count": len(result.labels), "loss": result.loss}
        rows = {
            name: json.loads(table.to_json(orient="records", double_precision=15)) for name, table in tables.items()
        }
        print(json.dumps(overall | {"by": rows, "labels": result.le.labels, "confusion": result.counts.tolist()}))
    else:
        print(f"accuracy {result.accuracy:.1%}, on {len(result.labels):,} windows")
        for name, table in tables.items():
            width = max(len(str(value)) for value in [name, *table["value"]])
            lines = (f"{value!s:<{width}}  {share:8.1%}  {count:7,}" for value, share, count in table.itertuples(False))
            print(printable("\n".join([f"\n{name:<{width}}  accuracy  windows", *lines])))
    if out or not as_json:
        draw_assessment(result, columns[:2][-1], model.stem, out := out or beside(model, "-evaluation"))
        typer.echo(f"\nthe pictures are in {out}", err=as_json)
