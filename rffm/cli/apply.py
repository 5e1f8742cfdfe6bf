"""The commands that make a classifier, measure it and put it to work."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from rffm.cli.options import Datatype, Overrides, Plugins, SampleRate, on_all_ranks, printable, run_plugins
from rffm.errors import RffmError, listed

if TYPE_CHECKING:
    from rffm.apply.prediction import Summary

MOST_LABELS, MOST_ROWS = 5, 20  # in a recording's summary

Hop = Annotated[int | None, typer.Option(min=1, metavar="SAMPLES", help="Between windows; by default a window.")]
Window = Annotated[
    int | None, typer.Option(min=1, max=2**20, metavar="SAMPLES", help="For embeddings; by default as in training.")
]
Folder = Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder; by default beside the model.")]
Format = Literal["onnx", "transformers", "weights"]
Paths = Annotated[list[Path], typer.Argument(metavar="PATH", help="Recordings, folders or globs.")]
ModelArgument = Annotated[
    Path, typer.Argument(metavar="MODEL", help="From `rffm finetune` or `rffm train-classifier`.")
]
AnyRate = Annotated[bool, typer.Option("--any-rate", help="Take samples as they are, and resample nothing.")]
Reject = Annotated[
    float, typer.Option(metavar="FRACTION", help="Of known transmissions that may be called unknown; 0 for none.")
]
Precision = Annotated[str, typer.Option(help="float32 or bf16. auto is bf16 on a GPU that has it.")]
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N. auto is a GPU where there is one.")]
Labelled = Annotated[
    Path,
    typer.Argument(metavar="LABELLED", help="Class folders, annotated SigMF, a CSV of labels, or labelled arrays."),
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
    from rffm.files import beside, check_folder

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


def predict(
    model: ModelArgument,
    paths: Paths,
    out: Folder = None,
    hop: Hop = None,
    sigmf: Annotated[
        bool, typer.Option(help="Also write annotated SigMF, with a link to or a copy of the samples.")
    ] = True,
    datatype: Datatype = None,
    sample_rate: SampleRate = None,
    any_rate: AnyRate = False,
    reject: Reject = 0.01,
    frequency: Annotated[float | None, typer.Option(metavar="HZ", help="What a pipe's receiver is tuned to.")] = None,
    device: Device = "auto",
    precision: Precision = "auto",
    plugins: Plugins = None,
) -> None:
    """Find the transmissions in recordings, and name each or call it unknown.

    With - for PATH it reads samples from a pipe, and prints a JSON line for each transmission.
    """
    if live := Path("-") in paths:
        if len(paths) > 1 or out or hop:
            raise RffmError("a pipe is read alone, and its results are printed. Leave out other paths, --out and --hop")
        if not (datatype and sample_rate) or sys.stdin.isatty():
            raise RffmError(
                "pipe samples in, and say what they are: "
                "rtl_sdr - | rffm predict MODEL - --datatype cu8 --sample-rate 2.048e6"
            )
    elif frequency is not None:
        raise RffmError("--frequency is for a pipe. A recording gives its own, in its metadata or its name")
    from rffm.apply import Monitor, load_classifier, write_predictions
    from rffm.files import beside

    run_plugins(plugins)
    classifier = load_classifier(model, device, precision=precision, reject=reject)
    if live and datatype:
        for event in Monitor(classifier, sample_rate, frequency, any_rate).follow(sys.stdin.buffer, datatype):
            print(json.dumps(event.row()), flush=True)
        return
    out = out or beside(model, "-predictions")
    for summary in write_predictions(classifier, paths, out, hop, datatype, sample_rate, any_rate, sigmf):
        print(printable(_text(summary)))
    print(f"wrote transmissions.csv, windows.csv, spectrograms{' and annotations' if sigmf else ''} to {out}")


def _text(summary: "Summary") -> str:
    """Return what was found in a recording, and a table of its first transmissions."""
    counts = [f"{label} {count:,}" for label, count in summary.events.most_common()]
    silence = f"{summary.windows['silence'] / summary.windows.total():.0%} silence"
    lines = [str(summary.recording), f"{silence}; transmissions: {listed(counts, MOST_LABELS) or 'none'}"]
    rows = [event.row() for event in summary.first[:MOST_ROWS]]
    timed = bool(summary.recording.sample_rate)
    columns = {"seconds": ".4f", "duration": ".4f"} if timed else {"offset": ",", "samples": ","}
    columns |= {"frequency": ",", "bandwidth": ",", "snr_db": ".1f", "confidence": ".2f"}
    columns = {name: form for name, form in columns.items() if any(row[name] is not None for row in rows)}
    lines += ["".join(f"{name:>14}" for name in columns) + "  label"] * bool(rows)
    for row in rows:
        cells = ("" if row[name] is None else format(row[name], form) for name, form in columns.items())
        lines.append("".join(f"{cell:>14}" for cell in cells) + f"  {row['label']}")
    if hidden := summary.events.total() - len(rows):
        lines.append(f"and {hidden:,} more")
    return "\n".join([*lines, ""])


def embed(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run, a checkpoint or a fine-tuned classifier.")],
    paths: Paths,
    out: Folder = None,
    window: Window = None,
    hop: Hop = None,
    datatype: Datatype = None,
    clusters: Annotated[bool, typer.Option(help="Also embed, cluster and score each transmission.")] = True,
    nearest: Annotated[
        Path | None, typer.Option(metavar="FILE", help="List the transmissions most like the strongest in this file.")
    ] = None,
    at: Annotated[int | None, typer.Option(metavar="SAMPLE", help="Or most like the one at this sample of it.")] = None,
    device: Device = "auto",
    precision: Precision = "auto",
    plugins: Plugins = None,
) -> None:
    """Write an embedding for each window and each transmission, and group the transmissions."""
    from rffm.apply import embed_transmissions, load_embedder, write_embeddings
    from rffm.apply.scanning import open_all
    from rffm.files import beside, check_folder

    run_plugins(plugins)
    if (at is not None and not nearest) or (nearest and not clusters):
        raise RffmError("--at needs --nearest, which does not go with --no-clusters")
    embedder, out = load_embedder(run, window, device, precision=precision), out or beside(run, "-embeddings")
    check_folder(out)
    recordings = open_all([*paths, nearest] if nearest else paths, datatype)
    found = embed_transmissions(embedder, recordings, datatype, nearest, at) if clusters else None
    count = write_embeddings(embedder, recordings, out, hop, None, found)
    print(f"wrote vectors.npy ({count:,} x {embedder.n_classes}), windows.csv and picture.png to {out}")
    if found:
        table = found[1]
        print(f"and transmissions.npy and .csv, with {len(table):,} in {table['cluster'].nunique():,} clusters")
        if len(table):
            shown = table.nsmallest(11, "distance") if nearest else table.nlargest(5, "novelty")
            text = shown.drop(columns=["low", "high", "snr_db"]).to_string(index=False, float_format="%.2f")
            print(printable(f"\nThe {'nearest' if nearest else 'most novel'}:\n{text}"))


def export(
    model: Annotated[Path, typer.Argument(metavar="MODEL_OR_RUN", help="A classifier, a run or a checkpoint.")],
    out: Annotated[Path | None, typer.Option(metavar="PATH", help="A new name; by default beside the model.")] = None,
    form: Annotated[
        Format, typer.Option("--format", help="transformers takes the backbone alone. weights is a RUN to share.")
    ] = "onnx",
    half: Annotated[bool, typer.Option("--half", help="Store the weights format in float16.")] = False,
    encoder: Annotated[bool, typer.Option("--encoder", help="Embeddings, and not logits, from a classifier.")] = False,
    unknown: Annotated[bool, typer.Option("--unknown", help="Add the output that tells what is unknown.")] = False,
    window: Window = None,
    plugins: Plugins = None,
) -> None:
    """Write a model as ONNX, a backbone for transformers, or a run's weights alone."""
    from rffm.apply import Classifier, Embedder, export_onnx, export_transformers, load_embedder
    from rffm.apply.classifier import load_model
    from rffm.checkpoint import export_weights
    from rffm.files import beside, claim_file

    run_plugins(plugins)
    if (encoder or window) if form == "weights" else half:
        raise RffmError("--half is for --format weights, and --encoder and --window are for the other formats")
    if unknown and form != "onnx":
        raise RffmError("--unknown is for --format onnx")
    if form == "weights":
        export_weights(model, out := claim_file(out or beside(model, "-weights", ".safetensors")), half)
        return print(f"wrote {out}")
    loaded = load_embedder(model, device="cpu") if encoder else load_model(model, "cpu")
    if window and isinstance(loaded, Classifier):
        raise RffmError("a classifier keeps the window that it was trained on. --window is for a run, or --encoder")
    if window and isinstance(loaded, Embedder):
        loaded = Embedder(loaded.model, window)
    if form == "transformers":
        out = out or beside(model, "-transformers")
        export_transformers(loaded, out)
        print(f"wrote {out}")
    else:
        out = out or beside(model, "-encoder" if encoder else "", ".onnx")
        difference = export_onnx(loaded, out, unknown)
        print(f"wrote {out}, for (batch, 1, 2, {loaded.input_samples}); onnxruntime agrees to {difference:.0e}")
