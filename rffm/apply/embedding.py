"""A vector for each window of some recordings."""

from bisect import bisect_right
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rffm.apply.embedder import Embedder
from rffm.apply.outputs import windows_table
from rffm.apply.scanning import Recordings, Scan, Window, open_all
from rffm.files import new_folder
from rffm.recordings import Annotation, Recording
from rffm.report.vectors import draw_vectors

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ["file", "offset"]
MOST_DRAWN = 5000
_START = attrgetter("start")


def embed(
    embedder: Embedder, recordings: Recordings, hop: int | None = None, datatype: str | None = None
) -> "tuple[np.ndarray, pd.DataFrame]":
    """The vectors, (windows, 2D) float32, and a table of the file and offset of each."""
    import pandas as pd  # the command does without it

    batches = [*Scan(embedder, open_all(recordings, datatype), hop)]
    rows = [(str(window.recording), window.start) for windows, _ in batches for window in windows]
    return np.concatenate([vectors for _, vectors in batches]), pd.DataFrame(rows, columns=COLUMNS)


def write_embeddings(
    embedder: Embedder, recordings: Recordings, out: str | Path, hop: int | None = None, datatype: str | None = None
) -> int:
    """The same in bounded memory, into a new folder: `vectors.npy`, `windows.csv` and `picture.png`. Counts them."""
    scan = Scan(embedder, open_all(recordings, datatype), hop)
    count, done = scan.count, 0
    picked = set(np.random.default_rng(0).choice(count, min(count, MOST_DRAWN), replace=False).tolist())
    points = np.empty((len(picked), embedder.n_classes), np.float32)
    drawn: list[Window] = []
    with new_folder(out) as folder, windows_table(folder, COLUMNS) as add_row:
        with (folder / "vectors.npy").open("wb") as array:
            header = {"descr": "<f4", "fortran_order": False, "shape": (count, embedder.n_classes)}
            np.lib.format.write_array_header_1_0(array, header)
            for windows, outputs in scan:
                vectors = outputs.float().numpy()
                array.write(vectors.tobytes())
                for window, vector in zip(windows, vectors, strict=True):
                    add_row([str(window.recording), window.start])
                    if done in picked:
                        points[len(drawn)] = vector
                        drawn.append(window)
                    done += 1
        draw_vectors(points, _groups(drawn, scan.recordings, scan.size), folder / "picture.png")
    return count


def _groups(windows: list[Window], recordings: list[Recording], size: int) -> list[str]:
    """What gives each window its colour: its label if all recordings have labels, or else its folder, or its file."""
    if all(x.examples or any(note.label for note in x.annotations) for x in recordings):
        notes = {x: sorted((note for note in x.annotations if note.label), key=_START) for x in recordings}
        return [_label_at(recording, notes[recording], start + size // 2) for recording, start, _ in windows]
    folders = {recording.path.parent for recording in recordings}
    if len(folders) == 1:
        return [recording.name for recording, _, _ in windows]
    depth = 1 if len({folder.name for folder in folders}) == len(folders) else 2  # such as day1/raw and day2/raw
    return ["/".join(recording.path.parent.parts[-depth:]) for recording, _, _ in windows]


def _label_at(recording: Recording, notes: list[Annotation], sample: int) -> str:
    """Of the annotations that hold the sample, the one that starts last."""
    if examples := recording.examples:
        return examples.classes[examples.labels[sample // examples.length]]
    begun = notes[: bisect_right(notes, sample, key=_START)]
    return next((str(note.label) for note in reversed(begun) if sample < note.start + note.length), "no label")
