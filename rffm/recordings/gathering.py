"""Many windows of many recordings, read into one array."""

from collections.abc import Sequence

import numpy as np

from rffm.recordings.recording import Recording


def gather(recordings: Sequence[Recording], sources: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """(N, length, 2) float32, where row i is of `recordings[sources[i]]` from `starts[i]` on.

    Windows that follow each other in a file are read at once. The samples of each datatype are decoded together.
    """
    out = np.empty((len(starts), length, 2), np.float32)
    used, which = np.unique(sources, return_inverse=True)
    datatypes = [recordings[source].datatype for source in used.tolist()]
    for datatype in set(datatypes):
        rows = np.flatnonzero(np.array([other == datatype for other in datatypes])[which])
        rows = rows[np.lexsort((starts[rows], sources[rows]))]
        source, start = sources[rows], starts[rows]
        firsts = np.flatnonzero(np.r_[True, (np.diff(source) != 0) | (np.diff(start) != length)])
        edges = (np.r_[firsts, len(rows)] * length).tolist()
        stored = np.empty((len(rows) * length, 2), datatype.component)
        for number, at, low, high in zip(
            source[firsts].tolist(), start[firsts].tolist(), edges, edges[1:], strict=False
        ):
            recordings[number].copy_stored(stored[low:high], at)
        out[rows] = datatype.decode(stored).view(np.float32).reshape(-1, length, 2)
    for row in np.flatnonzero(~np.isfinite(out).all(axis=(1, 2))):
        recordings[sources[row]].read(starts[row], length)  # it raises, with the file and the sample
    return out
