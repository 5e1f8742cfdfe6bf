"""Labels as researchers store them: what the name of an array or a column means, and CSV tables."""

import csv
import io
import itertools
import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rffm.errors import RecordingError
from rffm.recordings import limits, screening

# The words that give a name its role. Of two names for labels, the one with the earlier word wins.
LABEL: tuple[str, ...] = ("label", "labels", "lbl", "y", "target", "targets", "class")
LABEL += ("modulation", "modulations", "mod", "mods", "classes")
SNR = ("snr", "snrs", "z")
FILE = ("file", "files", "filename", "fname", "path", "filepath", "recording", "capture")
SPLITS = ("train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing")
_PHRASES = {"signal type": "class", "category": "class", "tags": "labels", "signal to noise ratio": "snr"}
_FILLERS = ("x", "data", "dataset", "iq", "samples", "signals", "features", "metadata", "meta", "name", "names", "db")
_ROLES = {"file": FILE, "snr": SNR[:2], "split": ("split", "set", "subset"), "start": ("start", "begin", "onset")}
_ROLES |= {"position": ("index", "idx"), "sample_rate": ("rate", "fs", "samplerate")}
_KEYS = ("id", "sample id", "example id", "signal id", "sample", "example", "row", "no", "unnamed 0")
TABLES = (".csv", ".tsv", ".txt")
TITLE_ROWS = 20  # the most that may stand above a header


def tidy(label: str) -> str:
    """Return the label in a form in which labels that look the same are equal."""
    return " ".join(unicodedata.normalize("NFC", label).replace("\0", " ").split())


def words(name: str) -> list[str]:
    """Return the words of a name such as `X_train`, `trainLabels` or `ytest`, in lower case."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|[XY]\b)|(?<=\b[xyXY])(?=(?i:train|test|val))", " ", name)
    text = " ".join(re.findall(r"[^\W\d_]+|\d+", spaced.lower()))
    return re.sub(rf"\b({'|'.join(_PHRASES)})\b", lambda match: _PHRASES[match[0]], text).split()


def rank(name: str, role: Sequence[str]) -> int | None:
    """Return the place in `role` of the name's best word, or None if the name has another role."""
    found = set(words(name))
    if "snr" not in role and found & set(SNR):
        return None
    return next((place for place, word in enumerate(role) if word in found), None)


def subject(name: str) -> frozenset[str]:
    """Return the words that say which set a name is about: `X_train` and `train_labels` both give "train"."""
    return frozenset(words(name)).difference(LABEL, SNR, _FILLERS)


def split_of(name: str) -> str:
    """Return the part of a split that a name speaks of, such as "train", or ""."""
    return next((word for word in words(name) if word in SPLITS), "")


def encode(values: np.ndarray, source: str) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the classes of a vector of numbers or text, sorted, and each value's index among them."""
    distinct, indices = np.unique(values, return_inverse=True)
    if values.dtype.kind == "f" and not (np.isfinite(distinct) & (distinct == distinct.round())).all():
        raise RecordingError(f"{source} holds fractions or NaN, which are no classes. Save integers or text")
    names = [tidy(x.decode(errors="replace") if isinstance(x, bytes) else _plain(str(x))) for x in distinct.tolist()]
    if "" in names:
        raise RecordingError(f"example {np.argmax(indices == names.index('')):,} has no label in {source}. Give it one")
    spellings: dict[str, str] = {}
    for name in names:
        if (first := spellings.setdefault(name.casefold(), name)) != name:
            raise RecordingError(f"{source} has both {first} and {name}. Spell each class in one way")
    classes = {name: index for index, name in enumerate(dict.fromkeys(names))}
    return tuple(classes), np.array([classes[name] for name in names], np.int64)[indices]


def _plain(text: str) -> str:
    """Return a whole number that was written as a float, such as `3.0` or `3.000e+00`, as an integer."""
    whole = re.fullmatch(r"-?\d+\.0+|-?\d\.\d+e[+]\d\d", text) and float(text).is_integer()
    return str(int(float(text))) if whole else text


class Row(NamedTuple):
    line: int
    label: str
    file: str
    position: float  # the example's index in its array; like the other numbers, NaN where there is none
    key: str  # from a column named like `id`, or not at all: a position, a file's stem, or neither
    start: float  # where in the file the label begins
    snr: float
    sample_rate: float | None
    split: str


def tables_in(folder: Path) -> list[Path]:
    """Return the files of a folder that may be tables of labels. Lists of class names are none."""
    return [
        path
        for path in sorted(folder.iterdir())
        if path.suffix.lower() in TABLES
        and path.is_file()
        and not path.name.startswith((".", "~$"))
        and (path.suffix.lower() != ".txt" or rank(path.stem, LABEL) is not None)
        and not {"classes", "names", "map", "mapping"} & set(words(path.stem))
    ]


def read_table(path: Path, required: bool = False) -> list[Row]:
    """Return the rows of a CSV of labels, as a script or a spreadsheet saves it, or none if it is something else.

    A table that is `required`, or named for labels, need not name its column of labels if it has only one that could
    be. Without a header, its columns are the label alone, or a file or an index and then the label.
    """
    extent, required = screening.extent_of(path), required or rank(path.stem, LABEL) is not None
    encoding = json.detect_encoding(head := extent.head(1 << 16))
    try:
        delimiter, start, columns = _header(head.decode(encoding, errors="replace"), required)
        if not (columns or required or path.stem == "metadata"):
            return []
        if extent.size > limits.TABLE_BYTES:
            raise RecordingError(f"{path.name} is over the limit of {limits.TABLE_BYTES >> 20} MiB. Save an array")
        lines = (top := _cells(extent.head(extent.size).decode(encoding), delimiter))[start:]
    except UnicodeError as error:
        raise RecordingError(f'{path.name} is not Unicode ({error}). Save it as "CSV UTF-8"') from error
    except csv.Error as error:
        raise RecordingError(f"{path.name} is no CSV: {error}") from error
    if lines and not columns:
        first = lines[0][1]
        if not required and not (len(first) > 1 and first[0].isdigit()):  # TorchSig's older metadata.csv has no header
            return []
        if len(first) == 2 and not _is_data(first[0]) and re.search(r"\.[a-zA-Z]", lines[-1][1][0]):
            first = (lines := lines[1:] or lines)[0][1]  # files and their labels, under a header in any language
        if len(first) > 1 and not _is_data(first[0]):
            raise RecordingError(f"{path.name} has no column of labels. Name one `label` in its first row")
        columns = {"label": 0} if len(first) == 1 else {"position" if first[0].isdigit() else "file": 0, "label": 1}
    width = len(top[max(start - 1, 0)][1]) if lines else 0
    rows = [_row(path.name, line, cells, columns, width) for line, cells in lines]
    # A column named `set` may be about something else; beside "train", a "holdout" is a part too.
    return rows if any(row.split in SPLITS for row in rows) else [row._replace(split="") for row in rows]


def _is_data(cell: str) -> bool:
    """Whether a row's first cell is an index or a file's name, so that the row is no header."""
    return bool(re.fullmatch(r"[\d.,+-]+|.*\.[a-zA-Z][\w-]*", cell))


def _row(table: str, line: int, cells: list[str], columns: dict[str, int], width: int) -> Row:
    text = defaultdict(str, {role: cells[column] for role, column in columns.items() if column < len(cells)})
    place = f"line {line:,} of {table}"
    if any(cells[width:]) or "\n" in text["label"]:
        raise RecordingError(f"{place} has more cells than the first row, or an open quote. Correct its quotes")
    if not text["label"] or ("file" in columns and not text["file"]):
        raise RecordingError(f"{place} lacks its label or its file. Fill it in, or remove it")
    position, start, snr, rate = (_number(text[role]) for role in ("position", "start", "snr", "sample_rate"))
    grouped = re.fullmatch(r"\d{1,3}[.,]\d{3}", text["sample_rate"])  # 250,000 may be 250
    for cell, value in (text["snr"], snr), (text["sample_rate"], math.nan if grouped else rate):
        if math.isnan(value) and cell.lower() not in ("", "nan", "na", "n/a", "none", "inf"):
            raise RecordingError(f"{place} has {cell!r:.40}, which is no plain number. Write it as in 250000 or -2.5")
    file, split = text["file"].replace("\\", "/"), text["split"] and (split_of(text["split"]) or text["split"].lower())
    in_hertz = rate if 1e3 <= rate < math.inf else None
    return Row(line, text["label"], file, position, text["key"], start, snr, in_hertz, split)


def _number(cell: str) -> float:
    """Return the cell's number, with either decimal mark, or NaN if it is none."""
    text = cell.replace("\N{MINUS SIGN}", "-").replace(",", ".").lower().removesuffix("db").strip()
    return float(text) if text and re.fullmatch(r"[+-]?\d+(\.\d*)?(e[+-]?\d+)?", text) else math.nan


def _cells(text: str, delimiter: str, most: int | None = None) -> list[tuple[int, list[str]]]:
    """Return the number and the cells of each line that is neither empty nor Excel's `sep=;`."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    lines = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return list(itertools.islice((x for x in lines if any(x[1]) and not x[1][0].startswith("sep=")), most))


def _header(text: str, required: bool) -> tuple[str, int, dict[str, int]]:
    """Return the delimiter, the number of lines before the data, and the column of each role in `Row`."""
    tops = {delimiter: _cells(text, delimiter, TITLE_ROWS) for delimiter in ",;\t|"}
    widths = {delimiter: sorted(len(cells) for _, cells in lines) or [0] for delimiter, lines in tops.items()}
    delimiter = max(";\t|,", key=lambda x: widths[x][len(widths[x]) // 2] > 1)  # a comma may be a decimal one
    width = widths[delimiter][len(widths[delimiter]) // 2]
    headers = [
        (_columns(cells, required), number)
        for number, (_, cells) in enumerate(tops[delimiter], 1)
        if len(cells) >= width
    ]
    if width == 1:  # a label such as "class A" is no header
        headers = [x for x in headers if tops[delimiter][x[1] - 1][1][0].lower().lstrip("# ") in LABEL]
    columns, start = max(headers, key=lambda header: len(header[0]), default=({}, 0))
    return (delimiter, start, columns) if columns else (delimiter, 0, {})


def _columns(names: list[str], required: bool) -> dict[str, int]:
    """Return the column of each role, if the cells are a header with labels in it."""
    if _is_data(names[0]):
        return {}
    columns: dict[str, int] = {}
    label = [word for word in LABEL if word != "y" or "x" not in map(str.lower, names)]  # x, y and z are a place
    for role, known in ({"label": label} | _ROLES).items():
        # A name counts if it says no more than its role: `file_name` does, and `file_size` does not.
        allowed = {*known, *_FILLERS, "sample", "sampling", "hz", "example", "type", "true", "id", "s", "sec"}
        ranked = [(rank(x, known), i) for i, x in enumerate(names) if set(words(x)) <= allowed]
        found = [(at, "id" in words(names[i]), "name" not in words(names[i]), i) for at, i in ranked if at is not None]
        if found:
            columns[role] = min(found)[-1]
    if keys := [i for i, name in enumerate(names) if " ".join(words(name)) in _KEYS or (i, name) == (0, "")]:
        columns["key"] = keys[-1]
    others = [column for column, name in enumerate(names) if name and column not in columns.values()]
    if required and "label" not in columns and len(others) == 1 and columns.keys() & {"file", "position", "key"}:
        columns["label"] = others[0]
    return columns if "label" in columns else {}


def in_order(rows: list[Row], source: str) -> list[Row]:
    """Return the rows in the order of their examples, which an index column gives where there is one."""
    if np.isnan(positions := np.array([row.position for row in rows])).all():
        steps = np.diff(keys := [_number(row.key) for row in rows])
        if (steps < 0).any() and (np.diff(np.sort(keys)) == 1).all():  # as in a shuffled DataFrame
            raise RecordingError(
                f"{source} numbers its rows out of order. Name that column `index` if it gives each example's place "
                "in the array, and remove it if the rows are in the array's order"
            )
        return rows
    if not (np.diff(positions) > 0).all() and not (np.diff(np.sort(positions)) == 1).all():
        raise RecordingError(f"the index column of {source} repeats or skips numbers. Correct it, or remove it")
    return [rows[number] for number in positions.argsort()]
