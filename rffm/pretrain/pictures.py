"""A run's report. It only reads the run, which may still be going."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from rffm.checkpoint import checkpoints, load_task, open_checkpoint
from rffm.data import open_data
from rffm.errors import RecordingError, RffmError
from rffm.files import atomically
from rffm.objectives import NextPatchPredictionTask
from rffm.objectives.linear import normalized
from rffm.pretrain.identity import Data
from rffm.pretrain.metrics import METRICS, read_metrics
from rffm.recordings import short_names
from rffm.report.curves import curves_of, draw_curves, draw_predictions, draw_runs

DRAWN_FROM, SHOWN, SHOWN_SAMPLES = 16, 4, 128


def draw_report(run: Path, out: Path, more: Sequence[str | Path] = ()) -> Iterator[Path]:
    """Write each picture, and yield its path. `more` is other runs to compare with, or recordings that have moved."""
    if any((Path(path) / METRICS).exists() for path in more):
        yield _save(draw_runs({str(path): _curves(Path(path)) for path in (run, *more)}), out / "runs.png")
        return
    yield _save(draw_curves(_curves(run), str(run)), out / "curves.png")
    if checkpoints(run) and (figure := _predictions(run, more)):
        yield _save(figure, out / "predictions.png")


def _curves(run: Path) -> dict[str, np.ndarray]:
    if not (curves := curves_of(read_metrics(run))):
        raise RffmError(f"{run} has not taken a step yet")
    return curves


@torch.no_grad()
def _predictions(run: Path, data: Sequence[str | Path]) -> Figure | None:
    """Draw windows from the best predicted to the worst, so that the picture does not flatter."""
    checkpoint = open_checkpoint(run)
    if not isinstance(task := load_task(checkpoint, device="cpu"), NextPatchPredictionTask):
        return None
    try:
        training, held_out = open_data(data, checkpoint.config.model_copy(update={"backend": "auto"}))
    except RecordingError as error:
        raise RecordingError(f"{error}\nThe predictions need the recordings: give their place after the run") from error
    source = held_out or training
    batch = source.at(0, examples=slice(DRAWN_FROM))
    predicted = torch.cat([task(part).outputs["predictions"] for part in batch.split(1, checkpoint.config.views)])
    targets, counted = task.targets(batch)
    true, predicted = (x.masked_fill(~counted, torch.nan) for x in (normalized(targets, counted), predicted))
    losses = (true - predicted).square().nanmean((1, 2))
    picks = losses.argsort()[torch.linspace(0, len(batch) - 1, min(SHOWN, len(batch))).round().long()].tolist()

    shown, origins = min(true.shape[1], max(1, SHOWN_SAMPLES // task.model.patch_size)), source.origins(0)
    starts = (counted.any(-1).sum(1) - shown).clamp_min(0).tolist()  # a window's end, which has the most to go by
    true, predicted = (torch.stack([x[i, starts[i] : starts[i] + shown] for i in picks]) for x in (true, predicted))
    names = short_names([x["file"] for x in origins if "file" in x])
    labels = [f"{names.get(origins[i].get('file'), 'generated')}, window's loss {losses[i]:.2f}" for i in picks]
    title = f"Step {checkpoint.step:,}, on {'held-out' if held_out else 'training'} windows"
    if Data.of(training, held_out).digest != checkpoint.header.get("data"):
        title = f"Step {checkpoint.step:,}. The recordings are not the run's, so these windows may not be held out"
    return draw_predictions(true.numpy(), predicted.numpy(), labels, title)


def _save(figure: Figure, path: Path) -> Path:
    with atomically(path) as partial:
        figure.savefig(partial, format="png", dpi=120)
    return path
