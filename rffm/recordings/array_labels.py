"""The labels of a stack of examples: from the arrays beside it, or from a table."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rffm.errors import RecordingError, listed
from rffm.recordings import labels, limits
from rffm.recordings.datatype import Given
from rffm.recordings.labels import LABEL, SNR, Row, rank, subject
from rffm.recordings.recording import Examples
from rffm.recordings.storage import Array, bytes_of

BLOCK_ROWS = 1 << 16  # RadioML's one-hot labels have half a gigabyte


def belong(stack: Array, other: Array, alone: bool) -> bool:
    """Whether the names are about one set. Beside a lone stack, one name may say more than the other."""
    first, second = subject(stack.name), subject(other.name)
    return first == second or (alone and (first < second or second < first))


def _plainness(array: Array, role: Sequence[str]) -> tuple[int, bool, int | None]:
    return len(subject(array.name)), "name" in array.name.lower(), rank(array.name.rpartition("/")[2], role)


def _in_role(related: Sequence[Array], role: Sequence[str]) -> list[Array]:
    """Return the arrays that are named for the role, with the plainest name first."""
    named = (x for x in related if _plainness(x, role)[-1] is not None)
    return sorted(named, key=lambda x: (_plainness(x, role), x.name))


def labels_from_arrays(stack: Array, related: Sequence[Array], kind: str) -> Examples | None:
    candidates = [x for x in _in_role(related, LABEL) if x.dtype.kind in "biufSU"]
    counts = [size for size in stack.sizes if stack.is_complex or size != 2 or stack.sizes.count(2) > 1]
    if not (fitting := [x for x in candidates if set(x.sizes) & set(counts)]):
        return None
    source = fitting[0]
    claims = {x.name: (_plainness(x, LABEL), x.sizes, x.dtype.kind) for x in fitting}
    if len(equals := [name for name, claim in claims.items() if claim == claims[source.name]]) > 1:
        raise RecordingError(f"{listed(equals)} may each be the labels. Name the right one `labels`")
    limits.check_expansion(sum(map(bytes_of, candidates)), "Save the labels as integers")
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


def only_label(arrays: Sequence[Array]) -> str | None:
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


def refuse_unfit(stack: Array, related: Sequence[Array]) -> None:
    """Refuse labels that are plainly meant for the stack, and cannot be used."""
    for array in (x for x in _in_role(related, LABEL) if x.sizes or x.dtype.kind == "O"):
        if array.dtype.kind == "O":
            raise RecordingError(
                f"{array.name} holds objects, which rffm does not unpickle. Save it as numbers or text: "
                ".astype(str) in NumPy, cellstr() in MATLAB"
            )
        raise RecordingError(f"{array.name} has shape {array.shape}, which fits no axis of {stack.shape}. Correct it")


def labels_from_table(path: Path, stack: Array, given: Given, shards: Sequence[Array]) -> Examples | None:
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
