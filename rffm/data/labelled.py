"""Labelled recordings to a Dataset whose samples stay in their files."""

import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from rffm.data.classes import Labels, find_classes
from rffm.data.clips import LENGTH, SOURCE, clips_of
from rffm.data.columns import CLIP, FILE, LABEL, MODULATION, OFFSET, RAILS, RECORDING, SAMPLE_RATE, SNR
from rffm.data.dataset import Dataset
from rffm.data.encoder import Encoder
from rffm.data.stored import Stored, StoredDtype
from rffm.errors import ArgumentError, RecordingError, check_count, listed
from rffm.recordings import Recording, RecordingWarning

WINDOW = 1024  # the longest that is chosen unasked


def load_labelled(
    path: str | Path,
    window: int | None = None,
    datatype: str | None = None,
    sample_rate: float | None = None,
    labels: Labels | None = None,
    longest_window: int = WINDOW,
) -> tuple[Dataset, Encoder]:
    """Windows of `window` samples from a folder of class folders, from annotated SigMF, or from a RadioML file.

    `datatype` and `sample_rate` are for files that give none. `labels` settles whether folders or annotations give
    the classes, where there are both. With no `window`, it is the median clip, or `longest_window` if that is less.
    """
    if window is not None:
        check_count("window", window)
    if sample_rate is not None and not 0 < sample_rate < np.inf:
        raise ArgumentError(f"sample_rate must be a positive number of Hz, not {sample_rate}")
    classes = find_classes(path, datatype, labels)
    recordings, clips = tuple(classes), clips_of(classes)
    longest = clips.groupby(LABEL)[LENGTH].max()
    if examples := recordings[0].examples if len(recordings) == 1 else None:
        le = Encoder([name for name in examples.classes if name in longest.index], MODULATION)
        window = window or examples.length
    else:
        le = Encoder(sorted(longest.index, key=_natural), LABEL)
        if window is None:
            usual = int(min(longest_window, clips[LENGTH].median()))
            if (window := min(usual, int(longest.min()))) < usual / 2:
                text = f"{path}: the window is {window:,} samples and not {usual:,}, to fit {longest.idxmin()}'s clips"
                warnings.warn(text, RecordingWarning, stacklevel=2)

    if len(lost := longest[longest < window]):
        raise RecordingError(
            f"{path}: every clip of {listed(lost.index)} is shorter than a window of {window:,} samples. "
            f"Give longer clips, or use a window of {lost.min():,} or less"
        )
    if short := int((clips[LENGTH] < window).sum()):
        text = (
            f"{path}: {short:,} of {len(clips):,} clips are shorter than a window of {window:,} samples, and left out"
        )
        warnings.warn(text, RecordingWarning, stacklevel=2)
    return Dataset(_tile(clips, recordings, int(window), sample_rate).rename(columns={LABEL: le.label_name})), le


def _natural(name: str) -> list[str | int]:
    """Puts "2" before "10"."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def _tile(clips: pd.DataFrame, recordings: tuple[Recording, ...], window: int, rate: float | None) -> pd.DataFrame:
    counts = clips[LENGTH].to_numpy() // window
    rows = clips.take(np.repeat(np.arange(len(clips)), counts)).reset_index(drop=True)
    within = np.arange(len(rows)) - np.repeat(counts.cumsum() - counts, counts)
    sources, starts = rows[SOURCE].to_numpy(copy=True), rows[CLIP].to_numpy() + within * window
    rows = rows.assign(
        **{name: Stored(StoredDtype(rail, window), recordings, sources, starts) for rail, name in enumerate(RAILS)},
        **{
            FILE: pd.Index([str(recording) for recording in recordings]).take(sources),
            OFFSET: starts.copy(),
            SAMPLE_RATE: np.array([recording.sample_rate or rate for recording in recordings], float)[sources],
        },
    )
    if SNR in rows and (rows[SNR] % 1 == 0).all():
        rows[SNR] = rows[SNR].astype(np.int64)
    first = [name for name in (*RAILS, LABEL, SNR, FILE, OFFSET, SAMPLE_RATE, RECORDING, CLIP) if name in rows]
    return rows[[*first, *rows.columns.drop([*first, SOURCE, LENGTH])]]
