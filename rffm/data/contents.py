"""Hashes of what recordings hold. They are the same for a copy, whatever its name, folder or metadata."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable

import numpy as np

from rffm.data.segments import Segments
from rffm.recordings import Recording
from rffm.recordings.recording import BLOCK_SAMPLES

BITS = 52  # so that a hash is exact as a float too
SAMPLES, STRETCHES = 1 << 16, 4  # that are hashed of one recording: a cold disk seeks for each stretch
CLOSER = 256  # times as many, where those are all constant
MOST_EXAMPLE_SAMPLES = 1 << 25  # RadioML 2016.10a has 28 M


def content_hashes(segments: Segments) -> np.ndarray:
    """Return the hash of each row's recording, or of its example in a data set. A file's channels share one."""
    groups = Counter[object]()
    for recording in segments.recordings:
        groups[recording.group] += _quick_hash(recording)
    hashes = segments.each(lambda recording: groups[recording.group] % (1 << BITS), np.int64)
    for source, recording in enumerate(segments.recordings):
        if examples := recording.examples:
            rows = segments.source == source
            numbers = segments.start[rows] // examples.length
            if len(recording) > MOST_EXAMPLE_SAMPLES:  # too large to read: the file's hash and the example's number
                hashes[rows] += numbers
            else:
                blocks = recording.blocks(examples.length * max(1, BLOCK_SAMPLES // examples.length))
                each = (_hash([row]) for block in blocks for row in block.reshape(-1, 2 * examples.length))
                hashes[rows] = np.fromiter(each, np.int64)[numbers]
    return hashes


def is_constant(recording: Recording) -> bool:
    """Return whether a recording holds one value throughout. Of a very long one, only many stretches are read."""
    looks = (recording.stretches(*look) for look in ((64, 2), (SAMPLES * CLOSER, STRETCHES * CLOSER)))
    first = recording.copy_stored(np.empty((1, 2), recording.datatype.component), 0)
    return all((part == first).all() for look in looks for part in look)


def whole_hash(recording: Recording) -> int:
    """Return a hash of every stored sample."""
    return _hash(recording.blocks())


def _quick_hash(recording: Recording) -> int:
    """Return a hash of all of a short recording, and of the length and a few stretches of any other."""
    if len(recording) <= SAMPLES:
        return whole_hash(recording)
    parts: Iterable[np.ndarray] = [*recording.stretches(SAMPLES, STRETCHES)]
    if all((part[1:] == part[:-1]).all() for part in parts):  # squelched captures would all look the same
        parts = recording.stretches(SAMPLES * CLOSER, STRETCHES * CLOSER)
    return _hash(itertools.chain([np.array([len(recording)], "<i8")], parts))


def _hash(parts: Iterable[np.ndarray]) -> int:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.data)
    return int.from_bytes(digest.digest()[:8]) >> (64 - BITS)
