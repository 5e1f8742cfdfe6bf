"""The one rule for NumPy, MATLAB and HDF5: which arrays hold samples, along which axes, and with which labels."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rffm.errors import RecordingError, listed
from rffm.recordings import labels, limits, names
from rffm.recordings.datatype import Datatype, Given
from rffm.recordings.labels import LABEL, SNR, Row, rank, subject
from rffm.recordings.recording import Annotation, Capture, Examples, Origins, Recording
from rffm.recordings.screening import NoSamplesError
from rffm.recordings.storage import Scratch, Storage

SHAPES = "complex vector, nor examples as complex (N, T) or real (N, 2, T) or (N, T, 2)"
SHORTEST_ROW = 64  # without labels, shorter rows are as likely one sample of many channels
BLOCK_ROWS = 1 << 16  # RadioML's one-hot labels have half a gigabyte


class Array(NamedTuple):
    """An array of a file, not yet read."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype  # of one component, where it is complex
    is_complex: bool
    load: Callable[[], Any]  # gives something to slice, with a last axis of I and Q where it is complex
    storage: Callable[[], Storage] | None = None  # its values as pairs, where they can be read in place
    column_major: bool = False

    @classmethod
    def of(
        cls,
        name: str,
        shape: tuple[int, ...],
        dtype: np.dtype,
        load: Callable[[], Any],
        storage: Callable[[np.dtype], Storage],
    ) -> "Array":
        """Describe values as NumPy or HDF5 store them. `storage` is given the dtype of a component."""
        if dtype.kind == "c" and dtype.itemsize <= 16:
            part = np.empty(0, dtype).real.dtype
        elif " ".join(dtype.names or ()).lower() in ("real imag", "re im", "r i", "i q"):
            if (part := dtype[0]).kind not in "iuf" or dtype != np.dtype([(x, part) for x in dtype.names or ()]):
                raise RecordingError(f"{name} has the dtype {dtype}. Save it as complex64 or complex128")
        else:
            return cls(name, shape, dtype, False, load, lambda: storage(dtype))
        return cls(name, shape, part, True, lambda: load()[()][..., None].view(part), lambda: storage(part))

    @property
    def sizes(self) -> list[int]:
        """Its shape without the axes of size 1."""
        return [size for size in self.shape if size != 1]

    @property
    def is_vector(self) -> bool:
        return self.is_complex and len(self.sizes) == 1 and 0 not in self.shape

    @property
    def is_stack(self) -> bool:
        """Whether it holds many examples."""
        return 0 not in self.shape and (len(self.sizes) == 2 if self.is_complex else self._has_pairs(3))

    @property
    def is_pairs(self) -> bool:
        """Whether it may be one capture, as real I and Q."""
        return not self.is_complex and self._has_pairs(2) and max(self.sizes) >= SHORTEST_ROW

    def _has_pairs(self, axes: int) -> bool:
        widest = {"f": 8, "i": 4, "u": 4}.get(self.dtype.kind, 0)
        return len(self.sizes) == axes and 2 in self.sizes and 0 < self.dtype.itemsize <= widest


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
    limits.check_expansion(sum(_bytes(x) for x in wanted if not x.storage), "Save it as HDF5, or with -v7.3")
    recordings, unclear = [], []
    for array in wanted:
        found = None
        if array.is_stack:
            if (math.prod(array.sizes) // max(array.sizes) if array.column_major else array.sizes[0]) > limits.EXAMPLES:
                raise RecordingError(f"it has more than the limit of {limits.EXAMPLES:,} examples. Split it")
            pool = [other for other in (*arrays, *beside) if not other.is_complex and len(other.sizes) <= 2]
            related = [x for x in pool if _belong(array, x, alone=len(shards or stacks) == 1)]
            found = _from_arrays(array, related, kind) or _from_table(path, array, given, shards or stacks)
            if not found:
                _refuse_unfit(array, related)
        if (axes := _axes(array, len(found.labels) if found else None, kind)) is None:
            unclear.append(array.name)
            continue
        recording = _recording(path, kind, array, axes, found)
        if len(wanted) == 1 and not found and (label := _only_label(arrays)):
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


def _belong(stack: Array, other: Array, alone: bool) -> bool:
    """Whether the names are about one set. Beside a lone stack, one name may say more than the other."""
    first, second = subject(stack.name), subject(other.name)
    return first == second or (alone and (first < second or second < first))


def _bytes(array: Array) -> int:
    return math.prod(array.shape) * array.dtype.itemsize * (1 + array.is_complex)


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
        limits.check_expansion(_bytes(array), "Save it with the examples along its first axis")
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


def _plainness(array: Array, role: Sequence[str]) -> tuple[int, bool, int | None]:
    return len(subject(array.name)), "name" in array.name.lower(), rank(array.name.rpartition("/")[2], role)


def _in_role(related: Sequence[Array], role: Sequence[str]) -> list[Array]:
    """Return the arrays that are named for the role, with the plainest name first."""
    named = (x for x in related if _plainness(x, role)[-1] is not None)
    return sorted(named, key=lambda x: (_plainness(x, role), x.name))


def _from_arrays(stack: Array, related: Sequence[Array], kind: str) -> Examples | None:
    candidates = [x for x in _in_role(related, LABEL) if x.dtype.kind in "biufSU"]
    counts = [size for size in stack.sizes if stack.is_complex or size != 2 or stack.sizes.count(2) > 1]
    if not (fitting := [x for x in candidates if set(x.sizes) & set(counts)]):
        return None
    source = fitting[0]
    claims = {x.name: (_plainness(x, LABEL), x.sizes, x.dtype.kind) for x in fitting}
    if len(equals := [name for name, claim in claims.items() if claim == claims[source.name]]) > 1:
        raise RecordingError(f"{listed(equals)} may each be the labels. Name the right one `labels`")
    limits.check_expansion(sum(map(_bytes, candidates)), "Save the labels as integers")
    values = source.load()
    if one_hot := len(source.sizes) == 2:
        if source.shape[0] not in counts or len(source.shape) > 2:
            values = np.asarray(values).reshape(source.sizes)
            values = values if len(values) in counts else values.T
        values = np.concatenate([_hot(values, at, source.name) for at in range(0, len(values), BLOCK_ROWS)])
    values = np.asarray(values).reshape(-1)
    classes, indices = labels.encode(values, source.name)
    if values.dtype.kind in "iuf" and (listing := next((x for x in candidates if x.dtype.kind in "SU"), None)):
        values = _named(values.astype(np.int64), listing, kind == "MATLAB" and not one_hot)
        classes, indices = labels.encode(values, listing.name)
    levels = (x for x in _in_role(related, SNR) if x.dtype.kind in "iuf" and x.sizes in ([], [len(indices)]))
    snr = np.asarray(level.load(), np.float32).reshape(-1) if (level := next(levels, None)) else np.float32("nan")
    return Examples(0, classes, indices, np.broadcast_to(snr, indices.shape).copy(), source.name)


def _only_label(arrays: Sequence[Array]) -> str | None:
    """Return the label of a file that holds one capture and one label."""
    singles = (x for x in _in_role(arrays, LABEL) if not (x.sizes or x.is_complex or subject(x.name)))
    source = next((x for x in singles if x.dtype.kind in "iufSU" and x.name.lower() != "y"), None)  # y is a place
    return source and labels.encode(np.asarray(source.load()).reshape(1), source.name)[0][0]


def _named(numbers: np.ndarray, listing: Array, counts_from_one: bool) -> np.ndarray:
    """Return each example's class by name, from a list of the classes or of the examples."""
    texts = np.asarray(listing.load()).reshape(-1)
    if len(texts) == len(numbers) > len(set(texts)):
        same = len(set(zip(texts, numbers, strict=True))) == len(set(texts)) == len(set(numbers))
        return texts if same else numbers  # else the text is about something else
    numbers = numbers - (numbers.min() >= 1 and (counts_from_one or numbers.max() == len(texts)))
    if numbers.min() < 0 or numbers.max() >= len(texts):
        raise RecordingError(f"its labels go beyond the {len(texts):,} names in {listing.name}. Correct one of them")
    return texts[numbers]


def _hot(one_hot: Any, start: int, name: str) -> np.ndarray:
    marked = np.asarray(one_hot[start : start + BLOCK_ROWS]) != 0
    if (wrong := marked.sum(1) != 1).any():
        raise RecordingError(f"row {start + wrong.argmax():,} of {name} is not one-hot. Save one label an example")
    return marked.argmax(1)


def _refuse_unfit(stack: Array, related: Sequence[Array]) -> None:
    """Refuse labels that are plainly meant for the stack, and cannot be used."""
    for array in (x for x in _in_role(related, LABEL) if x.sizes or x.dtype.kind == "O"):
        if array.dtype.kind == "O":
            raise RecordingError(
                f"{array.name} holds objects, which rffm does not unpickle. Save it as numbers or text: "
                ".astype(str) in NumPy, cellstr() in MATLAB"
            )
        raise RecordingError(f"{array.name} has shape {array.shape}, which fits no axis of {stack.shape}. Correct it")


def _from_table(path: Path, stack: Array, given: Given, shards: Sequence[Array]) -> Examples | None:
    """Look in a CSV that is named for the stack, then in one such as `labels.csv`, then in a folder's only one."""
    if not (tables := given.once(_tables_by_subject, path.parent)):
        return None
    lone = len(shards) == 1 and (path.suffix == ".npy" or given.once(_suffixes, path.parent)[path.suffix] == 1)
    own = [subject(f"{path.stem} {stack.name}"), subject(stack.name)] + [subject(path.stem)] * (len(shards) == 1)
    named = [*filter(None, own), frozenset[str]()]
    clash = len({labels.split_of(" ".join(key)) for key in (own[0], *tables)} - {""}) > 1
    for key in [*named, *tables] if lone and len(tables) == 1 and not clash else named:
        for table in tables.get(key, []):
            by_file = given.once(_rows_by_file, table)
            rows = by_file.get(path.name) or by_file.get("", [])
            of_file = len(rows) == 1 and rows[0].file  # that row labels the file, and not its examples
            if not rows or of_file or (key not in named and len(rows) != stack.sizes[0]):
                continue
            rows = labels.in_order(rows, table.name)
            if not (lone or rows[0].file or key):
                rows = _shard(rows, stack, shards, table.name)
            if len(rows) not in stack.sizes:
                raise RecordingError(
                    f"{table.name} has {len(rows):,} labels, which fits no axis of {stack.shape}. Give each one row"
                )
            classes, indices = labels.encode(np.array([row.label for row in rows]), table.name)
            snr = np.array([row.snr for row in rows], np.float32)
            splits = np.array([row.split for row in rows]) if any(row.split for row in rows) else None
            rate = rows[0].sample_rate if len({row.sample_rate for row in rows}) == 1 else None
            return Examples(0, classes, indices, snr, table.name, splits, rate)
    return None


def _suffixes(folder: Path) -> Counter[str]:
    return Counter(path.suffix for path in folder.glob("[!.]*"))


def _tables_by_subject(folder: Path) -> dict[frozenset[str], list[Path]]:
    tables: dict[frozenset[str], list[Path]] = {}
    for table in labels.tables_in(folder):
        tables.setdefault(subject(table.stem), []).append(table)
    return tables


def _rows_by_file(table: Path) -> dict[str, list[Row]]:
    by_file: dict[str, list[Row]] = {}
    for row in labels.read_table(table):
        by_file.setdefault(row.file.rpartition("/")[2], []).append(row)
    return by_file


def _shard(rows: list[Row], stack: Array, shards: Sequence[Array], table: str) -> list[Row]:
    """Return the stack's part of a table that runs through several in order of their names, as TorchSig's does."""
    order = sorted(shard.name for shard in shards)
    counts = {shard.name: shard.sizes[0] for shard in shards}
    padded = sorted(order, key=lambda name: [word.zfill(20) for word in labels.words(name)])
    numbered = len({frozenset(word for word in labels.words(name) if not word.isdigit()) for name in order}) == 1
    if len(shards) == 1 or sum(counts.values()) != len(rows) or padded != order or not numbered:
        raise RecordingError(
            f"{table} has {len(rows):,} labels, and it is unclear which are for which of the arrays beside it. "
            "Add a `file` column, or give each array a table of its own name"
        )
    start = sum(counts[name] for name in order[: order.index(stack.name)])
    return rows[start : start + counts[stack.name]]
