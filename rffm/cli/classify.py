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
    Precision,
    Reject,
    SampleRate,
    on_all_ranks,
    printable,
    run_plugins,
)

Labelled = Annotated[
    Path, typer.Argument(metavar="LABELLED", help="A folder of class folders, annotated SigMF, or a RadioML file.")
]
NewModel = Annotated[Path, typer.Option(metavar="MODEL", help="A new file for the classifier.")]
SETTINGS = """\b
Settings for --set, with their defaults:
  train.steps=auto  train.label_smoothing=0.1  train.micro_batch_tokens=auto
  data.window=auto  data.batch_size=auto  data.validation_share=0.1
  data.labels=auto  data.remove_carrier=auto  data.roll=true  data.augment.*
  data.detect=auto  data.model_rate=auto  data.remove_dc=auto
  optimizer.learning_rate=auto  optimizer.weight_decay=0.05  optimizer.clip_norm=1
  model.freeze=false  model.pretrained=true  task=classification  seed=0
  device=auto  precision=auto  backend=auto  compile=auto"""


def finetune(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run, a checkpoint, or mini, which comes with rffm.")],
    labelled: Labelled,
    out: NewModel,
    datatype: Datatype = None,
    sample_rate: SampleRate = None,
    overrides: Overrides = None,
    plugins: Plugins = None,
) -> None:
    """Make a classifier from a pretrained model."""
    with on_all_ranks():
        from rffm.apply import finetune

        run_plugins(plugins)
        finetune(run, labelled, out, _settings(overrides, datatype, sample_rate))


def train_classifier(
    architecture: Annotated[str, typer.Argument(metavar="NETWORK", help="cnn, cldnn, or one that a plug-in adds.")],
    labelled: Labelled,
    out: NewModel,
    datatype: Datatype = None,
    sample_rate: SampleRate = None,
    overrides: Overrides = None,
    plugins: Plugins = None,
) -> None:
    """Train a convolutional classifier from scratch."""
    with on_all_ranks():
        from rffm.apply import train_classifier

        run_plugins(plugins)
        train_classifier(architecture, labelled, out, _settings(overrides, datatype, sample_rate))


def _settings(overrides: list[str] | None, datatype: str | None, sample_rate: float | None) -> list[str]:
    given = {"data.datatype": datatype, "data.sample_rate": sample_rate}
    return [*(overrides or []), *(f"{key}={value}" for key, value in given.items() if value is not None)]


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
    reject: Reject = 0.01,
    device: Device = "auto",
    precision: Precision = "auto",
    plugins: Plugins = None,
) -> None:
    """Measure a classifier. It shows and draws the accuracy overall, by class and by any column."""
    from rffm.apply import assessment, load_classifier
    from rffm.apply.outputs import beside
    from rffm.files import check_folder

    run_plugins(plugins)
    if out:
        check_folder(out)
    classifier = load_classifier(model, device, precision=precision, reject=reject)
    result = assessment.assess(classifier, labelled, datatype, sample_rate, labels, any_rate, by or [])
    by = by or ["SNR" if "SNR" in result.df else result.le.label_name]
    columns = dict.fromkeys([result.le.label_name, *by])
    print(assessment.as_json(result, columns) if as_json else printable(assessment.as_text(result, columns)))
    if out or not as_json:
        out = out or beside(model, "-evaluation")
        assessment.draw_assessment(result, by[0], model.stem, out)
        typer.echo(f"\nthe pictures are in {out}", err=as_json)
