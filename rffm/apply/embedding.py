"""An embedding for each window of some recordings."""

import warnings
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rffm.apply.embedder import Embedder
from rffm.apply.scanning import Recordings, check_lengths, open_all, scan
from rffm.data.segments import Segments, Sliding
from rffm.display import Display
from rffm.errors import check_count, listed
from rffm.files import new_folder, new_table
from rffm.recordings import Annotation, Recording, RecordingWarning, short_names
from rffm.report.classifier import draw_embeddings

COLUMNS = ["file", "offset"]
MOST_DRAWN = 5000
_START = attrgetter("start")


def embed(
    embedder: Embedder, recordings: Recordings, hop: int | None = None, datatype: str | None = None
) -> tuple[np.ndarray, pd.DataFrame]:
    """Return the embeddings, (windows, 2D) float32, and a table of the file and offset of each."""
    batches = [*_embedded(embedder, _windows(embedder, recordings, hop, datatype))]
    rows = [(str(recording), start) for windows, _ in batches for recording, start, _ in windows]
    return np.concatenate([embeddings for _, embeddings in batches]), pd.DataFrame(rows, columns=COLUMNS)


def write_embeddings(
    embedder: Embedder,
    recordings: Recordings,
    out: str | Path,
    hop: int | None = None,
    datatype: str | None = None,
    transmissions: tuple[np.ndarray, pd.DataFrame] | None = None,
) -> int:
    """Write `vectors.npy`, `windows.csv` and `picture.png` into a new folder, in bounded memory. Return the count.

    What `embed_transmissions` returned goes beside them, as `transmissions.npy` and `transmissions.csv`.
    """
    sliding, done = _windows(embedder, recordings, hop, datatype), 0
    drawn, points = list[tuple[Recording, int, int]](), list[np.ndarray]()
    picked = np.random.default_rng(0).choice(count := len(sliding), min(count, MOST_DRAWN), replace=False)
    with new_folder(out) as folder, new_table(folder / "windows.csv", COLUMNS) as add_row:
        with (folder / "vectors.npy").open("wb") as array:
            header = {"descr": "<f4", "fortran_order": False, "shape": (count, embedder.n_classes)}
            np.lib.format.write_array_header_1_0(array, header)
            for windows, embeddings in _embedded(embedder, sliding):
                array.write(embeddings.tobytes())
                for recording, start, _ in windows:
                    add_row([str(recording), start])
                if (rows := np.isin(done + np.arange(len(windows)), picked)).any():
                    drawn += windows[rows]
                    points.append(embeddings[rows])
                done += len(windows)
        draw_embeddings(np.concatenate(points), _groups(drawn), folder / "picture.png")
        if transmissions:
            np.save(folder / "transmissions.npy", transmissions[0])
            with new_table(folder / "transmissions.csv", [*transmissions[1]]) as add_transmission:
                for row in transmissions[1].round(5).fillna("").itertuples(index=False):
                    add_transmission(row)
    return count


def _windows(embedder: Embedder, recordings: Recordings, hop: int | None, datatype: str | None) -> Sliding:
    """Return windows `hop` apart that cross no retune, and one against each capture's end, so no sample is unseen."""
    check_count("hop", 1 if hop is None else hop)
    sliding = Sliding(Segments.of(open_all(recordings, datatype)), embedder.input_samples, hop, to_end=True)
    check_lengths(sliding.segments, sliding.counts > 0, embedder.input_samples)
    return sliding


def _embedded(embedder: Embedder, sliding: Sliding) -> Iterator[tuple[Segments, np.ndarray]]:
    constants, done = Counter[Recording](), 0
    with Display(len(sliding), "window", stderr=True) as display:
        for windows, _, constant, outputs in scan(embedder, sliding):
            constants.update(recording for recording, _, _ in windows[constant])
            yield windows, outputs.float().numpy()
            display.show(done := done + len(windows))
    if constants:
        text = f"{constants.total():,} of {done:,} windows hold one value throughout, so their embeddings mean nothing"
        warnings.warn(f"{text}: {listed(constants, 5)}", RecordingWarning, stacklevel=3)


def _groups(windows: list[tuple[Recording, int, int]]) -> list[str]:
    """Return what gives each window its colour: its label if all recordings have labels, else its folder or file."""
    recordings = [*dict.fromkeys(recording for recording, _, _ in windows)]
    if all(x.examples or any(note.label for note in x.annotations) for x in recordings):
        notes = {x: sorted((note for note in x.annotations if note.label), key=_START) for x in recordings}
        return [_label_at(recording, notes[recording], start + size // 2) for recording, start, size in windows]
    folders = {recording: recording.path.parent for recording in recordings}
    groups: Mapping[Recording, Any] = folders if len({*folders.values()}) > 1 else {x: x for x in recordings}
    names = short_names({*groups.values()})
    return [names[groups[recording]] for recording, _, _ in windows]


def _label_at(recording: Recording, notes: list[Annotation], sample: int) -> str:
    """Return the label of the annotation that holds the sample and starts last."""
    if examples := recording.examples:
        return examples.classes[examples.labels[sample // examples.length]]
    begun = notes[: bisect_right(notes, sample, key=_START)]
    return next((str(note.label) for note in reversed(begun) if sample < note.start + note.length), "no label")
