"""A picture of many vectors."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rffm.report.classifier import texts

MOST_GROUPS = 20


def draw_vectors(vectors: np.ndarray, groups: Sequence[str], out: Path) -> None:
    """Write a PNG of their first two principal components. The largest groups get a colour each."""
    from matplotlib.figure import Figure  # without pyplot, which would look for a display

    points, shares = _principal_components(vectors)
    named, members = sorted(name for name, _ in Counter(groups).most_common(MOST_GROUPS)), np.array(groups)

    figure = Figure(figsize=(7.5, 6.5))
    axes, size = figure.subplots(), np.clip(200 / len(points) ** 0.5, 3, 7)
    for i, name in enumerate(named):
        marker = "o" if i < 10 else "^"  # the colours repeat after ten
        axes.plot(*points[members == name].T, marker, markersize=size, alpha=0.7, markeredgewidth=0)
    if (rest := ~np.isin(members, named)).any():
        axes.plot(*points[rest].T, "o", color="0.75", markersize=size, markeredgewidth=0, zorder=1)
    axes.set(xlabel=f"First component ({shares[0]:.0%} of the variance)", ylabel=f"Second component ({shares[1]:.0%})")
    names = texts([*named, "others"][: len(axes.lines)])
    legend = axes.legend(
        axes.lines, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, markerscale=8 / size
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(out, dpi=120, bbox_inches="tight")


def _principal_components(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The points (N, 2), and each axis's share of the variance, after every feature is given the same."""
    scaled = (vectors - vectors.mean(0)) / (vectors.std(0) + 1e-6)
    variances, directions = np.linalg.eigh(scaled.T @ scaled)  # in rising order
    return scaled @ directions[:, [-1, -2]], variances[[-1, -2]].clip(0) / max(variances.sum(), 1e-30)
