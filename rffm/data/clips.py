"""Recordings to a table of clips: stretches that have one label and no retune."""

import hashlib
import warnings
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from rffm.data.columns import CLIP, LABEL, RECORDING, SNR
from rffm.recordings import Annotation, Examples, Recording, RecordingWarning

SOURCE, LENGTH = "source", "length"  # which of the recordings a clip is in, and its number of samples
SNR_FIELD = "rffm:snr_db"
MOST_FIELDS = 32


def clips_of(classes: dict[Recording, str | None]) -> pd.DataFrame:
    """A row for each clip, with the commonest fields of the annotations as further columns."""
    tables, rows, fields = [], [], list[dict[str, Any]]()
    shared = 0
    for source, (recording, folder) in enumerate(classes.items()):
        number = _number(recording)
        if recording.examples:
            tables.append(_examples(recording.examples, source, number))
            continue
        reach = 0
        for clip in _within_captures(recording, _marked(recording, folder)):
            rows.append((clip.label, number, clip.start, source, clip.length))
            fields.append(dict(clip.fields))
            shared += clip.start < reach
            reach = max(reach, clip.start + clip.length)
    if shared:
        text = f"{shared:,} annotations overlap one with another label. Windows are not filtered, so they hold both"
        warnings.warn(text, RecordingWarning, stacklevel=3)
    if rows:
        keys = [key for key, _ in Counter(key for row in fields for key in row).most_common(MOST_FIELDS)]
        table = pd.DataFrame(rows, columns=[LABEL, RECORDING, CLIP, SOURCE, LENGTH])
        table = table.assign(**{key: [row.get(key, np.nan) for row in fields] for key in keys})
        if SNR_FIELD in keys:
            table[SNR] = pd.to_numeric(table.pop(SNR_FIELD), errors="coerce")
        tables.append(table)
    return pd.concat(tables, ignore_index=True)


def _number(recording: Recording) -> int:
    """The same whenever the recording is loaded, so that datasets can be joined. It is exact as a float too."""
    return int.from_bytes(hashlib.blake2b(ascii(recording.group).encode(), digest_size=8).digest()) >> 12


def _examples(examples: Examples, source: int, number: int) -> pd.DataFrame:
    """Each example of a data set counts as a recording."""
    index = np.arange(len(examples.labels))
    columns = {LABEL: pd.Index(examples.classes).take(examples.labels), SNR: examples.snr, RECORDING: number + index}
    return pd.DataFrame(columns | {CLIP: index * examples.length, SOURCE: source, LENGTH: examples.length})


def _marked(recording: Recording, folder: str | None) -> list[Annotation]:
    """The annotations that count, in order of time. Where two of one label overlap, the first keeps the samples."""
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


def _within_captures(recording: Recording, notes: list[Annotation]) -> Iterator[Annotation]:
    retunes = [capture.start for capture in recording.captures]
    for note in notes:
        end = note.start + note.length
        if inside := retunes[bisect_right(retunes, note.start) : bisect_left(retunes, end)]:
            edges = pairwise([note.start, *inside, end])
            yield from (note._replace(start=low, length=high - low) for low, high in edges)
        else:
            yield note
