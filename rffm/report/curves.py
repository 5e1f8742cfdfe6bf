"""A run's curves, and its predictions beside the truth."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LOSSES: dict[str, dict[str, Any]] = {
    "loss": {"label": "Training", "color": "C0", "linewidth": 1},
    "validation_loss": {"label": "Validation", "color": "C1", "marker": "o", "markersize": 4},
}
BASELINES: dict[str, dict[str, Any]] = {
    "zero_predictor_loss": {"label": "Zero predictor", "color": "gray", "linestyle": ":"},
    "linear_predictor_loss": {"label": "Linear predictor", "color": "C2", "linestyle": "--"},
}
SMALL = {"learning_rate": "Learning rate", "gradient_norm": "Gradient norm", "tokens_per_second": "Tokens a second"}


def draw_curves(rows: Sequence[Mapping[str, Any]], title: str) -> "Figure":
    """From the rows of `metrics.jsonl`."""
    from matplotlib.figure import Figure  # without pyplot, which would look for a display

    def series(key: str) -> np.ndarray:
        return np.array([(row["step"], row[key]) for row in rows if row.get(key) is not None]).reshape(-1, 2).T

    figure = Figure(figsize=(11, 6), layout="constrained")
    axes = figure.subplot_mosaic([["loss", key] for key in SMALL], width_ratios=[2, 1], sharex=True)
    for key, style in LOSSES.items():
        if (points := series(key)).size:
            axes["loss"].plot(*points, **style)
    for key, style in BASELINES.items():
        if (points := series(key)).size:
            axes["loss"].axhline(points[1, -1], **style)
    axes["loss"].set(xlabel="Step", ylabel="Loss")
    axes["loss"].set_title(title, parse_math=False)
    axes["loss"].legend()
    for key, label in SMALL.items():
        axes[key].plot(*series(key), linewidth=1)
        axes[key].set(ylabel=label, ylim=(0, 1.1 * series(key)[1].max(initial=0) or 1))
    axes[key].set_xlabel("Step")
    for each in axes.values():
        each.grid(alpha=0.3)
    return figure


def draw_predictions(true: np.ndarray, predicted: np.ndarray, labels: Sequence[str], title: str) -> "Figure":
    """Both are (examples, patches, 2P), with NaN where there is nothing to show."""
    from matplotlib.figure import Figure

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
