"""Pictures of a classifier's results and of embeddings."""

from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from numpy.typing import ArrayLike

from rffm.errors import RffmError

LONGEST_LABEL = 32
MOST_NUMBERED_CLASSES = 32  # beyond that, the cells are too small for text
MOST_LABELS = 80  # on one axis
MOST_GROUPS = 20  # with a colour of their own
MARKERS = "osD^v"

# Labels and file names are the user's text, and are never read as mathtext.
plain_text = rc_context({"text.parse_math": False, "axes.formatter.use_mathtext": False})


@plain_text
def draw_confusion(matrix: ArrayLike, labels: Sequence[Any], out: Path | str) -> None:
    """Write a PNG. Rows are true classes, as fractions or counts; one without examples is grey."""
    counts, names = np.asarray(matrix, float), _texts(labels)
    if counts.shape != (len(names), len(names)) or not names:
        raise RffmError(f"a confusion matrix of shape {counts.shape} does not fit {len(names)} labels")
    with np.errstate(invalid="ignore"):
        percent = 100 * counts / counts.sum(1, keepdims=True)
    side, margin = np.clip(0.36 * len(names), 3, 13), 0.075 * max(map(len, names))

    figure = Figure(figsize=(side + margin + 1.6, side + 0.72 * margin + 0.8), layout="compressed")
    axes = figure.subplots()
    image = axes.imshow(percent, cmap=colormaps["Blues"].with_extremes(bad="0.88"), vmin=0, vmax=100)
    figure.colorbar(image, label="Fraction of the true class (%)", pad=0.02, aspect=6 * side)
    ticks, shown = _thinned(names)
    axes.set_xticks(ticks, shown, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(ticks, shown)
    axes.set(xlabel="Predicted", ylabel="True")
    if len(names) <= MOST_NUMBERED_CLASSES:
        for row, column in np.argwhere(percent > 0.5):
            value = percent[row, column]
            color = "white" if value > 55 else "black"
            axes.text(column, row, f"{value:.0f}", ha="center", va="center", color=color, fontsize=9)
    figure.savefig(out, dpi=120, bbox_inches="tight")


@plain_text
def draw_accuracy(curves: Mapping[str, tuple[Sequence[Any], Sequence[float]]], column: str, out: Path | str) -> None:
    """Write a PNG of each curve's accuracies, from 0 to 1, against its values of the column.

    Finite numbers are joined by lines. Where any value is something else, each gets a place of its own on the axis,
    and a lone curve has bars.
    """
    if not curves or any(len(values) != len(accuracies) for values, accuracies in curves.values()):
        raise RffmError("give one or more curves, each with an accuracy for every value")
    if any(accuracy < 0 or accuracy > 1 for _, accuracies in curves.values() for accuracy in accuracies):
        raise RffmError("a curve has its values first, and then accuracies from 0 to 1")
    every = [value for values, _ in curves.values() for value in values]
    numeric = all(isinstance(x, Real) and not isinstance(x, bool) and np.isfinite(float(x)) for x in every)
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
        ticks, shown = _thinned(_texts([*places]))
        axes.set_xticks(ticks, shown, rotation=45, ha="right", rotation_mode="anchor")
    axes.set(xlabel="SNR (dB)" if column == "SNR" else column, ylabel="Accuracy", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    axes.legend(axes.lines, _texts([*curves]), loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)
    figure.savefig(out, dpi=120, bbox_inches="tight")


@plain_text
def draw_embeddings(embeddings: np.ndarray, groups: Sequence[str], out: Path) -> None:
    """Write a PNG of their first two principal components. The largest groups get a colour each."""
    points, fractions = _principal_components(embeddings)
    named, members = sorted(name for name, _ in Counter(groups).most_common(MOST_GROUPS)), np.array(groups)

    figure = Figure(figsize=(7.5, 6.5))
    axes, size = figure.subplots(), np.clip(200 / len(points) ** 0.5, 3, 7)
    for i, name in enumerate(named):
        marker = "o" if i < 10 else "^"  # the colours repeat after ten
        axes.plot(*points[members == name].T, marker, markersize=size, alpha=0.7, markeredgewidth=0)
    if (rest := ~np.isin(members, named)).any():
        axes.plot(*points[rest].T, "o", color="0.75", markersize=size, markeredgewidth=0, zorder=1)
    axes.set_xlabel(f"First component ({fractions[0]:.0%} of the variance)")
    axes.set_ylabel(f"Second component ({fractions[1]:.0%})")
    names = _texts([*named, "others"][: len(axes.lines)])
    axes.legend(axes.lines, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, markerscale=8 / size)
    figure.savefig(out, dpi=120, bbox_inches="tight")


def _principal_components(embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the points (N, 2), and each axis's fraction of the variance, with the features standardized."""
    scaled = (embeddings - embeddings.mean(0)) / (embeddings.std(0) + 1e-6)
    variances, directions = np.linalg.eigh(scaled.T @ scaled)  # in rising order
    return scaled @ directions[:, [-1, -2]], variances[[-1, -2]].clip(0) / max(variances.sum(), 1e-30)


def short_label(label: Any) -> str:
    """Return a label as text. A long one loses its middle, since names often differ only at their ends."""
    text, half = str(label).encode(errors="replace").decode(), LONGEST_LABEL // 2  # a file's name may be no Unicode
    return text if len(text) <= LONGEST_LABEL else f"{text[: half - 1]}…{text[-half:]}"


def _texts(labels: Sequence[Any]) -> list[str]:
    return [*map(short_label, labels)]


def _thinned(names: list[str]) -> tuple[range, list[str]]:
    step = -(-len(names) // MOST_LABELS)
    return range(0, len(names), step), names[::step]
