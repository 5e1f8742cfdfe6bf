"""The commands that make and judge classifiers."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from rffm.cli.options import (
    AnyRate,
    Datatype,
    Device,
    ModelArgument,
    Overrides,
    Plugins,
    SampleRate,
    printable,
    run_plugins,
)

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
    architecture: Annotated[Literal["cnn", "cldnn"], typer.Argument(metavar="NETWORK", case_sensitive=False)],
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
    sample_rate: SampleRate = None,
    any_rate: AnyRate = False,
    device: Device = "auto",
    plugins: Plugins = None,
) -> None:
    """Measure a classifier. It shows and draws the accuracy overall, by class and by any column."""
    from rffm.apply import assessment, load_classifier
    from rffm.apply.outputs import beside
    from rffm.files import check_folder

    run_plugins(plugins)
    if out:
        check_folder(out)
    result = assessment.assess(
        load_classifier(model, device), labelled, datatype, sample_rate, labels, any_rate, by or []
    )
    by = by or ["SNR" if "SNR" in result.df else result.le.label_name]
    columns = dict.fromkeys([result.le.label_name, *by])
    print(assessment.as_json(result, columns) if as_json else printable(assessment.as_text(result, columns)))
    if out or not as_json:
        out = out or beside(model, "-evaluation")
        assessment.draw_assessment(result, by[0], model.stem, out)
        typer.echo(f"\nthe pictures are in {out}", err=as_json)
