"""The batched read: many windows of many recordings, into one array."""

from collections import defaultdict

import numpy as np

from rffm.data.segments import Segments
from rffm.recordings.storage import Piece


def read(windows: Segments, size: int) -> np.ndarray:
    """Return the windows as (N, size, 2) float32. A sample that is not finite is an error that names its file."""
    out = read_into(np.empty((len(windows), size, 2), np.float32), windows)
    for recording, start, length in windows[~np.isfinite(out).all(axis=(1, 2))]:
        recording.read(start, length)  # it raises, with the file and the sample
    return out


def read_into(out: np.ndarray, windows: Segments) -> np.ndarray:
    """Fill and return `out`, (N, size, 2), with zeros after any shorter window. Floats are not checked.

    A float32 array gets decoded samples. An integer array gets them as stored, so all must be of its dtype.
    """
    used, which = np.unique(windows.source, return_inverse=True)
    datatypes = [windows.recordings[source].datatype for source in used.tolist()]
    for datatype in (distinct := set(datatypes)):
        if len(distinct) == 1 and datatype.component == out.dtype:
            _copy(out, windows)
        else:
            rows = np.array([other == datatype for other in datatypes])[which]
            stored = _copy(np.empty((rows.sum(), *out.shape[1:]), datatype.component), windows[rows])
            floats = out.dtype.kind == "f"
            out[rows] = datatype.decode(stored).view(np.float32).reshape(stored.shape) if floats else stored
    for row in np.flatnonzero(windows.length < out.shape[1]).tolist():
        out[row, windows.length[row] :] = 0
    return out


def _copy(out: np.ndarray, windows: Segments) -> np.ndarray:
    """Fill and return `out` with stored samples. Windows that follow each other in a file are read at once."""
    size, flat = out.shape[1], out.reshape(-1, 2)
    follows = (np.diff(windows.source) == 0) & (np.diff(windows.start) == size) & (windows.length[:-1] == size)
    firsts, lasts = np.flatnonzero(np.r_[True, ~follows]), np.flatnonzero(np.r_[~follows, True])
    pieces = defaultdict[int, list[Piece]](list)
    columns = windows.start[firsts], firsts * size, lasts * size + windows.length[lasts]
    for source, piece in zip(
        windows.source[firsts].tolist(), zip(*(x.tolist() for x in columns), strict=True), strict=True
    ):
        pieces[source].append(piece)
    for source, its in pieces.items():
        windows.recordings[source].copy_pieces(flat, its)
    return out
