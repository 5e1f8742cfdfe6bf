"""The commands that put a model to work."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from rffm.cli.options import (
    AnyRate,
    Datatype,
    Device,
    ModelArgument,
    Paths,
    Plugins,
    SampleRate,
    printable,
    run_plugins,
)
from rffm.errors import RffmError, listed

if TYPE_CHECKING:
    from rffm.apply.segments import Summary

MOST_LABELS = 5  # in a recording's summary

Hop = Annotated[int | None, typer.Option(min=1, metavar="SAMPLES", help="Between windows; by default a window.")]
Window = Annotated[
    int | None, typer.Option(min=1, max=2**20, metavar="SAMPLES", help="For vectors; by default as in training.")
]
Folder = Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder; by default beside the model.")]
Format = Literal["onnx", "transformers", "weights"]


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
    device: Device = "auto",
    plugins: Plugins = None,
) -> None:
    """Label recordings window by window. It writes a table and SigMF annotations."""
    from rffm.apply import load_classifier, write_predictions
    from rffm.apply.outputs import beside

    run_plugins(plugins)
    classifier, out = load_classifier(model, device), out or beside(model, "-predictions")
    for summary in write_predictions(classifier, paths, out, hop, datatype, sample_rate, any_rate, sigmf):
        print(printable(_text(summary)))
    print(f"wrote windows.csv{' and the annotations' if sigmf else ''} to {out}")


def _text(summary: "Summary") -> str:
    shares = [f"{label} {count / summary.samples.total():.0%}" for label, count in summary.samples.most_common()]
    lines = [str(summary.recording), listed(shares, MOST_LABELS), f"{'first':>14} {'last':>14}  confidence  label"]
    lines += [f"{x.start:14,} {x.end - 1:14,}  {x.confidence:10.2f}  {x.label}" for x in summary.first]
    if hidden := summary.count - len(summary.first):
        lines.append(f"{'':31}and {hidden:,} more")
    return "\n".join([*lines, ""])


def embed(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run, a checkpoint or a fine-tuned classifier.")],
    paths: Paths,
    out: Folder = None,
    window: Window = None,
    hop: Hop = None,
    datatype: Datatype = None,
    device: Device = "auto",
    plugins: Plugins = None,
) -> None:
    """Write a vector for each window, and draw them."""
    from rffm.apply import load_embedder, write_embeddings
    from rffm.apply.outputs import beside

    run_plugins(plugins)
    embedder, out = load_embedder(run, window, device), out or beside(run, "-embeddings")
    count = write_embeddings(embedder, paths, out, hop, datatype)
    print(f"wrote vectors.npy ({count:,} x {embedder.n_classes}), windows.csv and picture.png to {out}")


def export(
    model: Annotated[Path, typer.Argument(metavar="MODEL_OR_RUN", help="A classifier, a run or a checkpoint.")],
    out: Annotated[Path | None, typer.Option(metavar="PATH", help="A new name; by default beside the model.")] = None,
    form: Annotated[
        Format, typer.Option("--format", help="transformers takes the backbone alone. weights is a RUN to share.")
    ] = "onnx",
    half: Annotated[bool, typer.Option("--half", help="Store the weights format in float16.")] = False,
    encoder: Annotated[bool, typer.Option("--encoder", help="Vectors, and not logits, from a classifier.")] = False,
    window: Window = None,
    plugins: Plugins = None,
) -> None:
    """Write a model as ONNX, a backbone for transformers, or a run's weights alone."""
    from rffm.apply import Classifier, Embedder, export_onnx, export_transformers, load_embedder
    from rffm.apply.classifier import load_model
    from rffm.apply.outputs import beside, claim_file
    from rffm.checkpoint import export_weights

    run_plugins(plugins)
    if (encoder or window) if form == "weights" else half:
        raise RffmError("--half is for --format weights, and --encoder and --window are for the other formats")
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
        difference = export_onnx(loaded, out)
        print(f"wrote {out}, for (batch, 1, 2, {loaded.input_samples}); onnxruntime agrees to {difference:.0e}")
