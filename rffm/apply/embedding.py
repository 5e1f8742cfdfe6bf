"""A vector for each window of some recordings."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd

from rffm.apply.embedder import Embedder
from rffm.apply.outputs import as_text, new_folder
from rffm.apply.scanning import Recordings, Scan
from rffm.report.vectors import draw_vectors

COLUMNS = ["file", "offset"]
MOST_DRAWN = 5000


def embed(
    embedder: Embedder, recordings: Recordings, hop: int | None = None, datatype: str | None = None
) -> tuple[np.ndarray, pd.DataFrame]:
    """The vectors, (windows, 2D) float32, and a table of the file and offset of each."""
    batches = list(Scan(embedder, recordings, hop, datatype))
    rows = [(str(window.recording), window.start) for windows, _ in batches for window in windows]
    return np.concatenate([vectors for _, vectors in batches]), pd.DataFrame(rows, columns=COLUMNS)


def write_embeddings(
    embedder: Embedder, recordings: Recordings, out: str | Path, hop: int | None = None, datatype: str | None = None
) -> int:
    """The same in bounded memory, into a new folder: `vectors.npy`, `windows.csv` and `picture.png`. Counts them."""
    scan = Scan(embedder, recordings, hop, datatype)
    count, done, drawn = sum(1 for _ in scan.windows()), 0, []
    picked = set(np.random.default_rng(0).choice(count, min(count, MOST_DRAWN), replace=False).tolist())
    by_folder = len({recording.path.parent for recording in scan.recordings}) > 1
    with (
        new_folder(out) as folder,
        (folder / "vectors.npy").open("wb") as array,
        (folder / "windows.csv").open("w", newline="", errors="surrogateescape") as file,
    ):
        header = {"descr": "<f4", "fortran_order": False, "shape": (count, embedder.n_classes)}
        np.lib.format.write_array_header_1_0(array, header)
        (table := csv.writer(file)).writerow(COLUMNS)
        for windows, outputs in scan:
            array.write((vectors := outputs.float().numpy()).tobytes())
            for (recording, start, _), vector in zip(windows, vectors, strict=True):
                table.writerow([as_text(recording), start])
                if done in picked:
                    drawn.append((vector.copy(), (recording.path.parent if by_folder else recording.path).name))
                done += 1
        draw_vectors(np.stack([vector for vector, _ in drawn]), [name for _, name in drawn], folder / "picture.png")
    return count
