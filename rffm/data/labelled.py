"""Labelled recordings to a Dataset whose samples stay in their files."""

import re
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rffm.data.channels import Tuner
from rffm.data.classes import Labels, find_classes
from rffm.data.columns import CLIP, FILE, LABEL, MODULATION, OFFSET, RAILS, RECORDING, SAMPLE_RATE, SNR
from rffm.data.contents import content_hashes, whole_hash
from rffm.data.dataset import Dataset
from rffm.data.encoder import Encoder
from rffm.data.segments import Segments
from rffm.data.stored import Stored, StoredDtype
from rffm.errors import RecordingError, check_count, listed
from rffm.recordings import Annotation, Recording, RecordingWarning

WINDOW = 1024  # the longest that is chosen unasked
SNR_FIELD = "rffm:snr_db"
EDGES = ["core:freq_lower_edge", "core:freq_upper_edge"]
MOST_FIELDS = 32


@dataclass(frozen=True, eq=False)
class Clips:
    """The segments that have one label and no retune, and a row of `table` for each."""

    path: str | Path
    segments: Segments
    table: pd.DataFrame
    le: Encoder
    edges: np.ndarray  # (N, 2): an annotation's frequency edges in Hz, or NaN

    @classmethod
    def of(cls, path: str | Path, datatype: str | None, sample_rate: float | None, labels: Labels | None) -> "Clips":
        segments, table = _clips(find_classes(path, datatype, labels, sample_rate))
        names = set(table[LABEL].unique())
        first, *others = segments.recordings
        if (examples := first.examples) and first.format.startswith("RadioML") and not others:
            le = Encoder([name for name in examples.classes if name in names], MODULATION)
        else:
            le = Encoder(sorted(names, key=_natural), LABEL)
        edges = table.reindex(columns=EDGES).to_numpy(float)
        return cls(path, segments, table.drop(columns=EDGES, errors="ignore"), le, edges)

    def window(self, most: int, tuner: Tuner) -> int:
        """Return a data set's own length, or else the median clip's if it is under `most`, so that no class is lost."""
        lengths = self.segments.length / self.segments.each(lambda x: tuner.ratio(x.sample_rate))
        if len(self.segments.recordings) == 1 and self.segments.recordings[0].examples:
            return int(lengths[0])
        longest, usual = self._longest(lengths), int(min(most, np.median(lengths)))
        if (window := max(min(usual, int(longest.min())), 1)) < usual / 2:
            text = f"the window is {window:,} samples and not {usual:,}, to fit {longest.idxmin()}'s clips"
            warnings.warn(f"{self.path}: {text}", RecordingWarning, stacklevel=3)
        return window

    def tiled(self, tuner: Tuner) -> Dataset:
        """Return a row for each window that the clips hold side by side."""
        path, clips, size, sliding = self.path, self.segments, tuner.size, tuner.sliding(self.segments)
        if len(lost := self._longest(clips.length * size // sliding.size)[lambda longest: longest < size]):
            raise RecordingError(
                f"{path}: every clip of {listed(lost.index)} is shorter than a window of {size:,} samples. "
                f"Give longer clips, or use a window of {lost.min():,} or less"
            )
        if short := int((sliding.counts == 0).sum()):
            text = f"{short:,} of {len(clips):,} clips are shorter than a window of {size:,} samples, and left out"
            warnings.warn(f"{path}: {text}", RecordingWarning, stacklevel=3)
        reach = pd.Series(clips.end).groupby(clips.source).cummax().to_numpy()
        if shared := int(((clips.start[1:] < reach[:-1]) & (np.diff(clips.source) == 0)).sum()):
            text = f"{shared:,} annotations overlap one with another label. Windows are not filtered, so they hold both"
            warnings.warn(text, RecordingWarning, stacklevel=3)
        return self.dataset(*sliding[:], size)

    def dataset(self, windows: Segments, within: np.ndarray, size: int, **columns: Any) -> Dataset:
        """Return a row for each window, with the metadata of the clip that it lies `within`."""
        rows = self.table.take(within).reset_index(drop=True)
        columns |= {name: Stored(StoredDtype(rail, size), windows) for rail, name in enumerate(RAILS)}
        columns[FILE] = pd.Index([*map(str, windows.recordings)]).take(windows.source)
        columns[SAMPLE_RATE] = windows.each(lambda recording: recording.sample_rate, float)
        rows = rows.assign(**columns, **{OFFSET: windows.start.copy()})
        if SNR in rows and (rows[SNR] % 1 == 0).all():
            rows[SNR] = rows[SNR].astype(np.int64)
        first = [name for name in (*RAILS, LABEL, SNR, FILE, OFFSET, SAMPLE_RATE, RECORDING, CLIP) if name in rows]
        return Dataset(rows[[*first, *rows.columns.drop(first)]].rename(columns={LABEL: self.le.label_name}))

    def _longest(self, lengths: np.ndarray) -> pd.Series:
        return pd.Series(lengths).groupby(self.table[LABEL]).max()


def load_labelled(
    path: str | Path,
    window: int | None = None,
    datatype: str | None = None,
    sample_rate: float | None = None,
    labels: Labels | None = None,
) -> tuple[Dataset, Encoder]:
    """Return windows of `window` samples from a folder of class folders, from annotated SigMF, or from a RadioML file.

    `datatype` and `sample_rate` are as in `find_recordings`. `labels` settles whether folders or annotations give
    the classes, where there are both. With no `window`, it is the median clip, or 1,024 if that is less.
    """
    if window is not None:
        check_count("window", window)
    clips = Clips.of(path, datatype, sample_rate, labels)
    return clips.tiled(Tuner(int(window or clips.window(WINDOW, Tuner(1))))), clips.le


def _natural(name: str) -> list[str | int]:
    """Puts "2" before "10"."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def _clips(classes: dict[Recording, str | None]) -> tuple[Segments, pd.DataFrame]:
    """Return the segments that have one label and no retune, and a table of what is known of each."""
    parts = [_examples(recording) for recording in classes if recording.examples]
    if annotated := {recording: folder for recording, folder in classes.items() if not recording.examples}:
        parts.append(_annotations(annotated))
    segments, tables = zip(*parts, strict=True)
    clips = Segments.concat(segments)
    hashes, (sources, firsts) = content_hashes(clips), np.unique(clips.source, return_index=True)
    _refuse_copies(classes, {clips.recordings[i]: hashes[row] for i, row in zip(sources, firsts, strict=True)})
    return clips, pd.concat(tables, ignore_index=True).assign(**{RECORDING: hashes, CLIP: clips.start})


def _refuse_copies(classes: dict[Recording, str | None], hashes: dict[Recording, int]) -> None:
    """Raise if two classes hold the same samples. Only recordings whose hashes agree are read in full."""
    folders, firsts = defaultdict[int, set[str | None]](set), dict[int, Recording]()
    for recording in (filed := [recording for recording in hashes if classes[recording] is not None]):
        folders[hashes[recording]].add(classes[recording])
    for recording in (recording for recording in filed if len(folders[hashes[recording]]) > 1):
        if classes[first := firsts.setdefault(whole_hash(recording), recording)] != classes[recording]:
            raise RecordingError(f"{first} and {recording} hold the same samples, in two classes. Remove one")


def _examples(recording: Recording) -> tuple[Segments, pd.DataFrame]:
    """Return the examples of a data set, each of which counts as a recording."""
    assert recording.examples
    examples = recording.examples
    labels = pd.Index(examples.classes).take(examples.labels)
    return Segments.of([recording]), pd.DataFrame({LABEL: labels, SNR: examples.snr}).dropna(axis=1, how="all")


def _annotations(classes: dict[Recording, str | None]) -> tuple[Segments, pd.DataFrame]:
    """Return the annotations that count, cut at retunes, with the commonest of their fields as further columns."""
    recordings = tuple(classes)
    notes = [(source, note) for source, x in enumerate(recordings) for note in _marked(x, classes[x])]
    marked = Segments(recordings, *np.array([(source, note.start, note.length) for source, note in notes]).T)
    fields = [dict(note.fields) for _, note in notes]
    keys = [key for key, _ in Counter(key for row in fields for key in row).most_common(MOST_FIELDS)]
    table = pd.DataFrame({LABEL: [note.label for _, note in notes]})
    table = table.assign(**{key: [row.get(key, np.nan) for row in fields] for key in keys})
    middles, widths = np.array([(note.frequency, note.bandwidth) for _, note in notes], float).T
    table[EDGES] = middles[:, None] + widths[:, None] * [-0.5, 0.5]
    if SNR_FIELD in keys:
        table[SNR] = pd.to_numeric(table.pop(SNR_FIELD), errors="coerce")
    clips, rows = marked.within(Segments.of(recordings))
    return clips, table.take(rows)


def _marked(recording: Recording, folder: str | None) -> list[Annotation]:
    """Return the annotations that count, in order of time. Of two with one label, the first keeps any overlap."""
    wanted = [note for note in recording.annotations if note.label]
    if folder is not None:
        wanted = [note._replace(label=folder) for note in wanted if str(note.label).casefold() == folder.casefold()]
    marked, reach = [], Counter[str | None]()
    for note in sorted(wanted, key=lambda note: note.start) or [Annotation(0, len(recording), folder)]:
        start, end = max(note.start, reach[note.label]), note.start + note.length
        if end > start:
            marked.append(note if start == note.start else note._replace(start=start, length=end - start))
            reach[note.label] = end
    return sorted(marked, key=lambda note: note.start)
