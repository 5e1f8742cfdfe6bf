"""The batched read: many windows of many recordings, into one array."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rffm.data.channels import FIRST, LAST, RATIO, margins, tune
from rffm.data.segments import Segments
from rffm.recordings import Recording
from rffm.recordings.storage import Piece

BLOCK_SAMPLES = 1 << 20  # at a time


def read(windows: Segments, size: int) -> np.ndarray:
    """Return the windows as (N, size, 2) float32. A sample that is not finite is an error that names its file."""
    if windows.channel is not None:
        return _read_channels(windows, windows.channel, size)
    out = read_into(np.empty((len(windows), size, 2), np.float32), windows)
    for recording, start, length in windows[~np.isfinite(out).all(axis=(1, 2))]:
        recording.read(start, length)  # it raises, with the file and the sample
    return out


def chunks(recording: Recording, start: int, length: int, size: int = BLOCK_SAMPLES) -> Iterator[np.ndarray]:
    """Yield a stretch of a recording as complex samples, `size` at a time."""
    return (recording.read(start + done, min(size, length - done)) for done in range(0, length, size))


def _read_channels(windows: Segments, channel: np.ndarray, size: int) -> np.ndarray:
    """Read each window with the margins that its filter needs, as far as its capture goes."""
    out = np.empty((len(windows), size), np.complex64)
    for ratio in np.unique(channel[:, RATIO]).tolist():
        lead, length = margins(size, ratio)
        alike = np.flatnonzero(channel[:, RATIO] == ratio)
        for rows in np.array_split(alike, min(len(alike), 1 + len(alike) * length // BLOCK_SAMPLES)):
            wide = replace(windows[rows], start=windows.start[rows] - lead, length=np.full(len(rows), length))
            bounds = channel[rows][:, [FIRST, LAST]].T.astype(np.int64) if ratio else (0, wide.end)
            held = replace(wide.clipped(*bounds), channel=None)
            samples, missing = read(held, length).view(np.complex64)[..., 0], held.start - wide.start
            for row in np.flatnonzero(missing):
                samples[row] = np.roll(samples[row], missing[row])
            out[rows] = tune(samples, wide.start, channel[rows], size)
    return out.view(np.float32).reshape(len(out), size, 2)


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
