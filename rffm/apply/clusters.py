"""Transmissions without labels: an embedding, a cluster and a novelty score for each, and the nearest to a given one.

The windows of one transmission show which directions of the embedding mean nothing. Those are whitened away, and
transmissions are compared by their direction from the mean of all.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist, pdist, squareform

from rffm.apply.embedder import Embedder
from rffm.apply.scanning import Recordings, open_all, scan
from rffm.data.channels import Tuner, evenly
from rffm.data.reading import chunks
from rffm.data.segments import Segments, Sliding
from rffm.data.transmissions import SHORTEST_CAPTURE
from rffm.dsp import Transmission, detect, is_like_noise
from rffm.errors import ArgumentError
from rffm.recordings import Recording

COLUMNS = ["file", "offset", "samples", "low", "high", "snr_db"]
WINDOWS = 16  # of a transmission, at most
RIDGE = 0.1  # of the mean variance within transmissions
LEAST_RADIUS = 12  # whitened: nearer to the mean than this, a direction is chance
HEIGHTS = np.linspace(0.45, 0.7, 6)  # at which the tree may be cut. Distances run from 0 to 2
MOST_CLUSTERED, NEIGHBOURS = 2000, 5


def embed_transmissions(
    embedder: Embedder,
    recordings: Recordings,
    datatype: str | None = None,
    nearest: str | Path | None = None,
    at: int | None = None,
) -> tuple[np.ndarray, pd.DataFrame]:
    """Return each transmission's mean embedding, and a table of its place, cluster and novelty.

    `nearest` is one of the recordings. It adds each `distance` from its strongest transmission, or that at sample `at`.
    """
    tuner, rows, windows = Tuner(embedder.input_samples), list[tuple](), []
    captures = Segments.of(open_all(recordings, datatype))
    for row, (recording, first, length) in enumerate(captures := captures[captures.length >= tuner.size]):
        for found in _transmissions(recording, first, length):
            channel = tuner.channel(found, recording.sample_rate, first, first + length)
            starts = tuner.starts(found, recording.sample_rate, WINDOWS).clip(first, first + length - tuner.size)
            windows.append(np.array([(len(rows), captures.source[row], start, *channel) for start in starts]))
            rows.append((str(recording), found.start, found.end - found.start, found.low, found.high, found.snr_db))
    table = pd.DataFrame(rows, columns=COLUMNS)
    given = None if nearest is None else _row_of(table, captures.recordings, open_all(nearest, datatype)[0].path, at)
    if not rows:
        return np.empty((0, embedder.n_classes), np.float32), table.assign(cluster=0, novelty=0.0)

    columns = np.concatenate(windows)
    owners, source, start = columns[:, :3].astype(np.int64).T
    segments = Segments(captures.recordings, source, start, np.full(len(start), tuner.size), columns[:, 3:])
    embeddings, within = _means_and_scatter(embedder, segments, owners)
    points = directions(embeddings, within)
    table["cluster"], table["novelty"] = clusters_and_novelty(points)
    if given is not None:
        table["distance"] = np.linalg.norm(points - points[given], axis=1)
    return embeddings, table


def _transmissions(recording: Recording, first: int, length: int) -> Iterator[Transmission]:
    """Yield what the detector finds in a capture, or else all of it, unless that is long and only noise."""
    whole = [Transmission.throughout(first, first + length)]
    if recording.examples or length < SHORTEST_CAPTURE:
        yield from whole
    elif found := [x.moved(first) for x in detect(chunks(recording, first, length), recording.sample_rate)]:
        yield from sorted(found, key=lambda x: x.start)
    elif not is_like_noise(recording.read(first + (length - SHORTEST_CAPTURE) // 2, SHORTEST_CAPTURE)[None])[0]:
        yield from whole


def _row_of(table: pd.DataFrame, recordings: Sequence[Recording], file: Path, at: int | None) -> int:
    same = [str(x) for x in recordings if x.path.resolve() == file.resolve()]
    rows = table[table["file"].isin(same)]
    rows = rows if at is None else rows[(rows["offset"] <= at) & (at < rows["offset"] + rows["samples"])]
    if rows.empty:
        place = "" if at is None else f" at sample {at:,}"
        raise ArgumentError(f"{file} is not among the recordings, or no transmission was found there{place}")
    return int(rows.index[int(rows["snr_db"].fillna(0).argmax())])


def _means_and_scatter(embedder: Embedder, windows: Segments, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean embedding of each owner's windows, and the covariance of the windows about those means."""
    counts, width = np.bincount(owners), embedder.n_classes
    means, squares = np.zeros((len(counts), width)), np.zeros((width, width))
    for _, rows, _, outputs in scan(embedder, Sliding(windows, embedder.input_samples)):
        embeddings = outputs.double().numpy()
        np.add.at(means, owners[rows], embeddings / counts[owners[rows], None])
        squares += embeddings.T @ embeddings
    return means.astype(np.float32), (squares - means.T * counts @ means) / max(len(owners) - len(counts), 1)


def directions(embeddings: np.ndarray, within: np.ndarray) -> np.ndarray:
    """Return the embeddings centered, whitened by the covariance `within` transmissions, and at most of length 1."""
    centered, (variances, axes) = embeddings - embeddings.mean(0), np.linalg.eigh(within)
    ridge = RIDGE * variances.clip(0).mean() + 1e-6 * np.square(embeddings).mean() + 1e-30
    whitened = centered @ (axes / np.sqrt(variances.clip(0) + ridge)).astype(np.float32)
    return whitened / np.linalg.norm(whitened, axis=1, keepdims=True).clip(LEAST_RADIUS)


def clusters_and_novelty(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's cluster, from 0 for the largest, and its mean distance from its nearest neighbours.

    The tree is by average linkage, and is cut where the silhouette is best. Of very many points, an even sample makes
    the tree, and the others join their nearest.
    """
    if len(points) == 1:
        return np.zeros(1, int), np.zeros(1)
    sample = evenly(len(points), MOST_CLUSTERED)
    tree, distances = linkage(condensed := pdist(points[sample]), "average"), squareform(condensed)
    cuts = (fcluster(tree, height, "distance") - 1 for height in HEIGHTS)
    labels = max(cuts, key=lambda labels: _silhouette(distances, labels))
    clusters, novelty = np.empty(len(points), int), np.empty(len(points))
    for rows in np.array_split(np.arange(len(points)), -(-len(points) // MOST_CLUSTERED)):
        apart = cdist(points[rows], points[sample])
        clusters[rows], apart[rows[:, None] == sample] = labels[apart.argmin(1)], np.inf
        novelty[rows] = np.sort(apart)[:, : min(NEIGHBOURS, len(sample) - 1)].mean(1)
    return np.argsort(-np.bincount(clusters), kind="stable").argsort()[clusters], novelty


def _silhouette(distances: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean silhouette, in which a point that is alone counts 0. One cluster scores below all else."""
    if not labels.any():
        return -np.inf
    rows, sizes = np.arange(len(labels)), np.bincount(labels)
    sums = (csr_array((np.ones(len(rows)), (labels, rows))) @ distances).T
    own = sums[rows, labels] / np.maximum(sizes[labels] - 1, 1)
    sums[rows, labels] = np.inf
    other = (sums / sizes).min(1)
    return float(np.mean((other - own) / np.maximum(own, other) * (sizes[labels] > 1)))
