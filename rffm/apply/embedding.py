"""A vector for each window of some recordings."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rffm.apply.embedder import Embedder
from rffm.apply.outputs import new_folder, windows_table
from rffm.apply.scanning import Recordings, Scan, open_all
from rffm.recordings import Recording
from rffm.report.vectors import draw_vectors

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ["file", "offset"]
MOST_DRAWN = 5000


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
    count, done, groups = scan.count, 0, _groups(scan.recordings)
    picked = set(np.random.default_rng(0).choice(count, min(count, MOST_DRAWN), replace=False).tolist())
    drawn = np.empty((len(picked), embedder.n_classes), np.float32)
    names: list[str] = []
    with new_folder(out) as folder, windows_table(folder, COLUMNS) as add_row:
        with (folder / "vectors.npy").open("wb") as array:
            header = {"descr": "<f4", "fortran_order": False, "shape": (count, embedder.n_classes)}
            np.lib.format.write_array_header_1_0(array, header)
            for windows, outputs in scan:
                vectors = outputs.float().numpy()
                array.write(vectors.tobytes())
                for (recording, start, _), vector in zip(windows, vectors, strict=True):
                    add_row([str(recording), start])
                    if done in picked:
                        drawn[len(names)] = vector
                        names.append(groups[recording])
                    done += 1
        draw_vectors(drawn, names, folder / "picture.png")
    return count


def _groups(recordings: list[Recording]) -> dict[Recording, str]:
    """What gives each its colour: its folder, or its own name if all are in one."""
    folders = {recording.path.parent for recording in recordings}
    if len(folders) == 1:
        return {x: f"{x.path.name} {x.part}".strip() for x in recordings}
    depth = 1 if len({folder.name for folder in folders}) == len(folders) else 2  # such as day1/raw and day2/raw
    return {x: "/".join(x.path.parent.parts[-depth:]) for x in recordings}
