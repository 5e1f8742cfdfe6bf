"""The one rule for NumPy, MATLAB and HDF5: which arrays hold samples, and along which axes."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rffm.errors import RecordingError, listed
from rffm.recordings import labels, limits, names
from rffm.recordings.array_labels import belong, labels_from_arrays, labels_from_table, only_label, refuse_unfit
from rffm.recordings.datatype import Datatype, Given
from rffm.recordings.recording import Annotation, Capture, Examples, Origins, Recording
from rffm.recordings.screening import NoSamplesError
from rffm.recordings.storage import SHORTEST_ROW, Array, Scratch, Storage, bytes_of

SHAPES = "complex vector, nor examples as complex (N, T) or real (N, 2, T) or (N, T, 2)"


def recordings_of(
    path: Path,
    kind: str,
    arrays: Sequence[Array],
    given: Given,
    beside: Sequence[Array] = (),
    shards: Sequence[Array] = (),
) -> list[Recording]:
    """Return a recording for each array of samples in a file.

    A `.npy` file has one array, so the folder supplies the rest: labels `beside` it, and all its stacks as `shards`.
    """
    if not holds_samples(arrays):
        arrays = [_as_complex(array, given) for array in arrays]
    stacks = [array for array in arrays if array.is_stack]
    wanted = sorted((array for array in arrays if array.is_vector or array.is_stack), key=lambda array: array.name)
    limits.check_expansion(sum(bytes_of(x) for x in wanted if not x.storage), "Save it as HDF5, or with -v7.3")
    recordings, unclear = [], []
    for array in wanted:
        found = None
        if array.is_stack:
            if (math.prod(array.sizes) // max(array.sizes) if array.column_major else array.sizes[0]) > limits.EXAMPLES:
                raise RecordingError(f"it has more than the limit of {limits.EXAMPLES:,} examples. Split it")
            pool = [other for other in (*arrays, *beside) if not other.is_complex and len(other.sizes) <= 2]
            related = [x for x in pool if belong(array, x, alone=len(shards or stacks) == 1)]
            found = labels_from_arrays(array, related, kind) or labels_from_table(path, array, given, shards or stacks)
            if not found:
                refuse_unfit(array, related)
        if (axes := _axes(array, len(found.labels) if found else None, kind)) is None:
            unclear.append(array.name)
            continue
        recording = _recording(path, kind, array, axes, found)
        if len(wanted) == 1 and not found and (label := only_label(arrays)):
            recording = dataclasses.replace(recording, annotations=(Annotation(0, len(recording), label),))
        recordings.append(
            recording if path.suffix.lower() == ".npy" else dataclasses.replace(recording, member=array.name)
        )
    problem = f"nothing says which axis of {listed(unclear, 5)} is time"
    if unclear and not recordings:
        raise RecordingError(
            f"{problem}. Store N labels with it, where N is not its T, or save each capture as a vector"
        )
    if not recordings:
        held = listed([f"{x.name} {x.dtype.name} {x.shape}" for x in arrays], 4) or "nothing"
        problem = f"it holds {held}, and no {SHAPES}"
        if pairs := next((x for x in arrays if x.is_pairs), None):
            raise RecordingError(f"{problem}. If that is I and Q, give the datatype {Datatype.of(pairs.dtype).name}")
        raise NoSamplesError(f"{problem}. If that is I and Q, save I + 1j * Q", "no complex array")
    warnings = (f"{problem}, so it is skipped",) if unclear else ()
    return [names.named(dataclasses.replace(recording, warnings=warnings)) for recording in recordings]


def holds_samples(arrays: Sequence[Array]) -> bool:
    return any(array.is_vector or array.is_stack for array in arrays)


def _as_complex(array: Array, given: Given) -> Array:
    """Return a real (T, 2) or (2, T) array as a complex vector, if its name or the given datatype says it is I/Q."""
    if not (array.is_pairs and ("iq" in labels.words(array.name) or given.datatype == Datatype.of(array.dtype))):
        return array
    axis = array.sizes.index(2)

    def load() -> np.ndarray:
        return np.moveaxis(np.squeeze(array.load()), axis, 1)

    in_place = array.storage if axis != array.column_major else None
    return Array(array.name, (max(array.sizes),), array.dtype, True, load, in_place)


def _axes(array: Array, count: int | None, kind: str) -> list[int] | None:
    """Return the axes of the examples, of time, and of I and Q, among `array.sizes`; or None if that is unclear."""
    sizes = array.sizes
    if array.is_vector:
        return [0]
    pairs: list[int | None] = [None] if array.is_complex else [axis for axis in range(3) if sizes[axis] == 2]
    layouts = [
        [first, time] + ([] if pair is None else [pair])
        for first in range(len(sizes))
        for time in range(len(sizes))
        for pair in pairs
        if len({first, time, pair}) == 3 and sizes[first] == (count or sizes[first])
    ]
    if len(layouts) > 1 and kind != "MATLAB":  # examples come first in Python; MATLAB has no such habit
        layouts = [x for x in layouts if x[0] == 0 and (count or sizes[x[1]] >= SHORTEST_ROW)]
    return layouts[0] if len(layouts) == 1 else None


def _recording(path: Path, kind: str, array: Array, axes: list[int], found: Examples | None) -> Recording:
    sizes = [array.sizes[axis] for axis in axes]
    count, length = (1, *sizes)[:2] if array.is_vector else sizes[:2]
    stored = [len(axes) - 1 - axis for axis in axes] if array.column_major else axes
    if array.storage and stored in (sorted(stored), [0, 2, 1]):
        storage = _Planar(array.storage(), length) if stored == [0, 2, 1] else array.storage()
    else:
        limits.check_expansion(bytes_of(array), "Save it with the examples along its first axis")
        values = np.asarray(array.load()).reshape(array.sizes + [2] * array.is_complex)
        values = values.transpose(axes + [len(axes)] * array.is_complex)
        storage = Scratch.holding([np.ascontiguousarray(values, array.dtype)], array.dtype)
    # Examples without labels are captures, which no window crosses either.
    spans = [(0, count * length)] if found else [(number * length, length) for number in range(count)]
    captures, examples = tuple(Capture(*span) for span in spans), found and dataclasses.replace(found, length=length)
    origins = Origins(f"{kind} header")
    recording = Recording(path, kind, Datatype.of(array.dtype), storage, captures, origins, examples=examples)
    return recording.with_metadata(found.sample_rate if found else None, origin="table of labels")


@dataclass(frozen=True, eq=False)
class _Planar:
    """Examples that each hold all their I and then all their Q."""

    pairs: Storage
    length: int

    def read_into(self, out: np.ndarray, start: int) -> None:
        for part, example, within in _by_example(out, start, self.length):
            for component in 0, 1:
                first, odd = divmod((2 * example + component) * self.length + within, 2)
                self.pairs.read_into(block := np.empty(((odd + len(part) + 1) // 2, 2), out.dtype), first)
                part[:, component] = block.reshape(-1)[odd : odd + len(part)]


def selected(recording: Recording, rows: np.ndarray) -> Recording:
    """Return a recording of some of the examples."""
    examples = recording.examples
    assert examples
    examples = dataclasses.replace(examples, labels=examples.labels[rows], snr=examples.snr[rows], splits=None)
    storage, captures = _Selected(recording.storage, examples.length, rows), (Capture(0, len(rows) * examples.length),)
    return dataclasses.replace(recording, storage=storage, captures=captures, examples=examples)


@dataclass(frozen=True, eq=False)
class _Selected:
    every: Storage
    length: int
    rows: np.ndarray

    def read_into(self, out: np.ndarray, start: int) -> None:
        for part, example, within in _by_example(out, start, self.length):
            self.every.read_into(part, int(self.rows[example]) * self.length + within)


def _by_example(out: np.ndarray, start: int, length: int) -> Iterator[tuple[np.ndarray, int, int]]:
    """Yield each part of `out` that one example fills, with that example and the part's start in it."""
    for at in range(-(start % length), len(out), length) if len(out) else ():
        yield out[max(at, 0) : at + length], *divmod(start + max(at, 0), length)
