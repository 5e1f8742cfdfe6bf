"""Pictures of a classifier's results. Labels are the user's text, and are never read as mathtext."""

from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rffm.errors import RffmError

LONGEST_LABEL = 32
MOST_NUMBERED_CLASSES = 32  # beyond that, the cells are too small for text
MOST_LABELS = 80  # on one axis
MARKERS = "osD^v"


def draw_confusion(matrix: ArrayLike, labels: Sequence[Any], out: Path | str) -> None:
    """Write a PNG. Rows are true classes, as shares or counts; one without examples is grey."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure  # without pyplot, which would look for a display

    counts, names = np.asarray(matrix, float), texts(labels)
    if counts.shape != (len(names), len(names)) or not names:
        raise RffmError(f"a confusion matrix of shape {counts.shape} does not fit {len(names)} labels")
    with np.errstate(invalid="ignore"):
        percent = 100 * counts / counts.sum(1, keepdims=True)
    side, margin = np.clip(0.36 * len(names), 3, 13), 0.075 * max(map(len, names))

    figure = Figure(figsize=(side + margin + 1.6, side + 0.72 * margin + 0.8), layout="compressed")
    axes = figure.subplots()
    image = axes.imshow(percent, cmap=colormaps["Blues"].with_extremes(bad="0.88"), vmin=0, vmax=100)
    figure.colorbar(image, label="Share of the true class (%)", pad=0.02, aspect=6 * side)
    ticks, shown = _thinned(names)
    axes.set_xticks(ticks, shown, parse_math=False, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(ticks, shown, parse_math=False)
    axes.set(xlabel="Predicted", ylabel="True")
    if len(names) <= MOST_NUMBERED_CLASSES:
        for row, column in np.argwhere(percent > 0.5):
            value = percent[row, column]
            color = "white" if value > 55 else "black"
            axes.text(column, row, f"{value:.0f}", ha="center", va="center", color=color, fontsize=9)
    figure.savefig(out, dpi=120, bbox_inches="tight")


def draw_accuracy(curves: Mapping[str, tuple[Sequence[Any], Sequence[float]]], column: str, out: Path | str) -> None:
    """Write a PNG of each curve's accuracies, from 0 to 1, against its values of the column.

    Finite numbers are joined by lines. Where any value is something else, each gets a place of its own on the axis,
    and a lone curve has bars.
    """
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    if not curves or any(len(values) != len(accuracies) for values, accuracies in curves.values()):
        raise RffmError("give one or more curves, each with an accuracy for every value")
    if any(accuracy < 0 or accuracy > 1 for _, accuracies in curves.values() for accuracy in accuracies):
        raise RffmError("a curve has its values first, and then accuracies from 0 to 1")
    every = [value for values, _ in curves.values() for value in values]
    numeric = all(
        isinstance(value, Real) and not isinstance(value, bool) and np.isfinite(float(value)) for value in every
    )
    places = {text: place for place, text in enumerate(dict.fromkeys(map(str, every)))}

    figure = Figure(figsize=(8 if numeric else np.clip(0.2 * len(places), 8, 16), 4.5))
    axes = figure.subplots()
    for number, (values, accuracies) in enumerate(curves.values()):
        x = np.array(values if numeric else [places[str(value)] for value in values], float)
        style = MARKERS[(number + number // 10) % len(MARKERS)] + "-" * numeric  # the colours repeat after ten
        axes.plot(np.sort(x), np.asarray(accuracies)[x.argsort()], style, markersize=5, clip_on=False)
        if not numeric and len(curves) == 1:
            axes.bar(x, accuracies, 0.6, alpha=0.4)
    if not numeric:
        ticks, shown = _thinned(texts([*places]))
        axes.set_xticks(ticks, shown, parse_math=False, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_xlabel("SNR (dB)" if column == "SNR" else column, parse_math=False)
    axes.set(ylabel="Accuracy", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    legend = axes.legend(axes.lines, texts([*curves]), loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(out, dpi=120, bbox_inches="tight")


def texts(labels: Sequence[Any]) -> list[str]:
    """Long ones lose their middle, since names often differ only at their ends."""
    half = LONGEST_LABEL // 2
    plain = (str(label).encode(errors="replace").decode() for label in labels)  # a file's name may be no Unicode
    return [text if len(text) <= LONGEST_LABEL else f"{text[: half - 1]}…{text[-half:]}" for text in plain]


def _thinned(names: list[str]) -> tuple[range, list[str]]:
    step = -(-len(names) // MOST_LABELS)
    return range(0, len(names), step), names[::step]
