"""A picture of a whole recording, of any length, from a bounded number of samples."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import EngFormatter

from rffm.report.classifier import plain_text, short_label

BINS, COLUMNS, FRAMES = 256, 1024, 128  # at most; a column averages FRAMES spectra
RANGE_DB = 80
Read = Callable[[int, int], np.ndarray]  # start and count to complex samples
COLORS = ["#ff5050", "#40e040", "#50a0ff", "#ffd000", "#ff60ff", "#00e0e0", "#ff9020", "#b090ff", "#c0ff80", "#ffb0c0"]
MOST_NAMED = 20  # boxes with their label above them; more get a legend


class Box(NamedTuple):
    start: int
    end: int
    low: float  # in cycles per sample
    high: float
    label: str


def spectrogram(read: Read, length: int) -> np.ndarray:
    """Return (bins, columns) in dB, from the lowest frequency up. A tone of amplitude 1 has 0 dB."""
    bins = min(BINS, length, max(16, 1 << (length.bit_length() // 2)))  # a short recording trades bins for columns
    hop, window = max(1, bins // 2), np.hanning(bins + 2)[1:-1]
    frames = (length - bins) // hop + 1
    columns = min(COLUMNS, frames)
    power = []
    for first, end in itertools.pairwise(column * frames // columns for column in range(columns + 1)):
        samples = read(first * hop, (min(end - first, FRAMES) - 1) * hop + bins)
        spectra = np.fft.fft(np.lib.stride_tricks.sliding_window_view(samples, bins)[::hop] * window / window.sum())
        power.append(np.mean(np.abs(spectra) ** 2, axis=0))
    return 10 * np.log10(np.maximum(np.fft.fftshift(power, axes=1).T, 1e-30))


@plain_text
def draw_spectrogram(
    read: Read,
    length: int,
    out: Path,
    title: str,
    sample_rate: float | None = None,
    center_frequency: float | None = None,
    retunes: Sequence[int] = (),
    boxes: Sequence[Box] = (),
) -> None:
    """Write a PNG. Where the frequency is unknown or changes, the axis shows the offset from it."""
    decibels, rate = spectrogram(read, length), sample_rate or 1.0
    center = center_frequency if sample_rate and not retunes else None
    bins = len(decibels)
    bottom = (center or 0) - (bins // 2 + 0.5) * rate / bins  # the edge of the lowest bin
    top = decibels.max()
    floor = min(max(np.percentile(decibels, 5), top - RANGE_DB), top - 10)

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    axes = figure.subplots()
    extent = (0, length / rate, bottom, bottom + rate)
    shades = {"vmin": floor, "vmax": max(top, -290), "cmap": "gray" if boxes else "viridis"}
    image = axes.imshow(decibels, origin="lower", aspect="auto", extent=extent, **shades)
    labels, shown = sorted({box.label for box in boxes}), dict[str, Rectangle]()
    for start, end, low, high, label in boxes:
        number, corner = labels.index(label), (start / rate, (center or 0) + low * rate)
        style: dict[str, Any] = {
            "color": COLORS[number % len(COLORS)],
            "linestyle": "--" if number >= len(COLORS) else "-",
        }
        shown[label] = Rectangle(corner, (end - start) / rate, (high - low) * rate, fill=False, **style)
        axes.add_patch(shown[label])
        if len(boxes) <= MOST_NAMED:
            place = corner[0], (center or 0) + high * rate
            text = axes.annotate(short_label(label), place, (0, 3), textcoords="offset points", annotation_clip=False)
            text.set(color=style["color"], fontsize=8, clip_on=True, clip_path=axes.patch, in_layout=False)
    if len(boxes) > MOST_NAMED:
        named = labels[: 2 * len(COLORS)]
        handles = [shown[label] for label in named]
        figure.legend(handles, map(short_label, named), loc="outside lower center", ncols=6, fontsize=8)
    figure.colorbar(image, label="Power in a bin (dB)", pad=0.01)
    for start in retunes:
        axes.axvline(start / rate, color="white", linestyle="--", linewidth=1)
    axes.set_title(title)
    if sample_rate:
        axes.set(xlabel="Time", ylabel="Offset from the center frequency" if center is None else "Frequency")
        axes.xaxis.set_major_formatter(EngFormatter("s"))
        axes.yaxis.set_major_formatter(lambda hertz, _: _tick(hertz, max(abs(bottom), abs(bottom + rate))))
    else:
        axes.set(xlabel="Sample", ylabel="Cycles a sample")
    figure.savefig(out, dpi=120)


def _tick(hertz: float, largest: float) -> str:
    """Return a tick's text. EngFormatter keeps six digits, too few for a narrow channel at a high frequency."""
    factor, unit = (1e6, "MHz") if largest >= 1e6 else (1e3, "kHz") if largest >= 1e3 else (1, "Hz")
    return f"{round(hertz / factor, 9):.10g} {unit}"
