"""A run's curves, and its predictions beside the truth."""

import math
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

LOSSES: dict[str, dict[str, Any]] = {
    "loss": {"label": "Training", "color": "C0", "linewidth": 1},
    "validation_loss": {"label": "Validation", "color": "C1", "marker": "o", "markersize": 4},
}
BASELINES: dict[str, dict[str, Any]] = {
    "zero_predictor_loss": {"label": "Zero predictor", "color": "gray", "linestyle": ":"},
    "linear_predictor_loss": {"label": "Linear predictor", "color": "C2", "linestyle": "--"},
}
SMALL = {"learning_rate": "Learning rate", "gradient_norm": "Gradient norm", "tokens_per_second": "Tokens a second"}
MOST_POINTS, MOST_MARKERS = 500, 60
NUMBERS = (float, int)


def curves_of(rows: Iterable[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """Return the steps and values (2, N) of each key of `metrics.jsonl` that is drawn.

    A NaN stands where the validation windows changed, so that no line joins losses that do not compare.
    """
    points = {key: array("d") for key in (*LOSSES, *BASELINES, *SMALL)}
    held_out = None
    for row in rows:
        before, held_out = held_out, row.get("validation_set", held_out)
        if before not in (None, held_out):
            for key in "validation_loss", *BASELINES:
                points[key].extend([row["step"], math.nan])
        for key, found in points.items():
            if isinstance(value := row.get(key), NUMBERS) and math.isfinite(value):
                found.append(row["step"])
                found.append(value)
    return {key: np.array(found).reshape(-1, 2).T for key, found in points.items() if np.isfinite(found[1::2]).any()}


def draw_curves(curves: Mapping[str, np.ndarray], title: str) -> Figure:
    figure = Figure(figsize=(11, 6), layout="constrained")
    axes = figure.subplot_mosaic([["loss", key] for key in SMALL], width_ratios=[2, 1], sharex=True)
    for key, style in LOSSES.items():
        if key in curves:
            _plot(axes["loss"], curves[key], **style)
    for key, style in BASELINES.items():
        if key in curves:  # a level for each set of validation windows
            steps, values = curves[key][:, np.isfinite(curves[key][1])]
            last = np.append(np.diff(values) != 0, True)
            axes["loss"].hlines(values[last], [0, *steps[last][:-1]], steps[last], **style)
    if "loss" in curves and 0 < 3 * (first := curves["loss"][1, 0]) < axes["loss"].get_ylim()[1]:
        axes["loss"].set_ylim(0, 3 * first)  # a divergence would flatten all that came before it
    axes["loss"].set(xlabel="Step", ylabel="Loss")
    axes["loss"].set_title(title, parse_math=False)
    axes["loss"].legend(loc="upper right")
    for key, label in SMALL.items():
        points = curves.get(key, np.empty((2, 0)))
        _plot(axes[key], points, color="C0", linewidth=1)
        least, most = points[1].min(initial=np.inf), points[1].max(initial=0)
        spiky = key == "gradient_norm" and 0 < 30 * least < most
        axes[key].set(ylabel=label, **{"yscale": "log"} if spiky else {"ylim": (0, 1.1 * most or 1)})
    axes[key].set_xlabel("Step")
    axes[key].ticklabel_format(axis="x", scilimits=(0, 4), useMathText=True)
    for each in axes.values():
        each.grid(alpha=0.3)
    return figure


def draw_runs(runs: Mapping[str, Mapping[str, np.ndarray]]) -> Figure:
    """Return a panel for each curve, with a line for each of the named runs."""
    figure = Figure(figsize=(12, 7), layout="constrained")
    panels = {key: f"{style['label']} loss" for key, style in LOSSES.items()} | SMALL
    axes = figure.subplot_mosaic([[key for key in LOSSES for _ in SMALL], [key for key in SMALL for _ in LOSSES]])
    styles: list[Any] = [{"color": f"C{i}", "linestyle": ("-", "--", ":")[i // 10 % 3]} for i in range(len(runs))]
    for key, label in panels.items():
        for curves, style in zip(runs.values(), styles, strict=True):
            _plot(axes[key], curves.get(key, np.empty((2, 0))), marker=".", linewidth=1, **style)
        axes[key].set(xlabel="Step", ylabel=label)
        axes[key].grid(alpha=0.3)
    legend = figure.legend([Line2D([], [], **style) for style in styles], runs, loc="outside upper center", ncols=3)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _plot(axes: Axes, points: np.ndarray, **style: Any) -> None:
    """Draw a curve. Many points become the medians of stretches, in a band from their least to their most."""
    steps, values = points
    if len(steps) > MOST_POINTS:
        stretches = np.array_split(values, MOST_POINTS)
        steps = np.array([x.mean() for x in np.array_split(steps, MOST_POINTS)])
        least, values, most = np.array([(x.min(), np.median(x), x.max()) for x in stretches]).T
        axes.fill_between(steps, least, most, color=style["color"], alpha=0.25, linewidth=0)
    if len(steps) > MOST_MARKERS:
        style["marker"] = ""
    axes.plot(steps, values, **style)


def draw_predictions(true: np.ndarray, predicted: np.ndarray, labels: Sequence[str], title: str) -> Figure:
    """Return a figure of true and predicted patches, both (examples, patches, 2P). NaN is not drawn."""
    examples, patches, elements = true.shape
    figure = Figure(figsize=(12, 1 + 1.7 * examples), layout="constrained")
    grid = figure.subplots(examples, 2, sharex=True, sharey="row", squeeze=False)
    for row, wanted, found, label in zip(grid, true, predicted, labels, strict=True):
        for part, axes in enumerate(row):
            axes.plot(wanted.ravel()[part::2], color="0.35", linewidth=1, label="True")
            axes.plot(found.ravel()[part::2], color="C1", linewidth=1.4, label="Predicted")
            for edge in range(1, patches):
                axes.axvline(edge * elements / 2 - 0.5, color="0.85", linewidth=0.8, zorder=0)
            axes.set_title(f"{'IQ'[part]}: {label}", loc="left", fontsize=9, parse_math=False)
            axes.margins(x=0)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    figure.suptitle(title, parse_math=False)
    figure.supxlabel("Sample. Each patch is normalized, and predicted from those before it.", fontsize=10)
    return figure
