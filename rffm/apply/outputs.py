"""Where results go. Nothing that exists is ever overwritten."""

import contextlib
import csv
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rffm.errors import RffmError
from rffm.files import unused, writing

FORMULA_STARTS = tuple("=+-@\t\r")


def beside(model: Path, ending: str, suffix: str = "") -> Path:
    """A new name next to a classifier or a run, or in the current folder where that place is read-only."""
    model = model.resolve() if model.name in ("", "..") else model
    folder = model.parent if os.access(model.parent, os.W_OK) else Path()
    return unused(folder, (model.name if model.is_dir() else model.stem) + ending, suffix)


def claim_file(path: str | Path) -> Path:
    """Fail before the work, and not after it, if the file exists or could not be made."""
    if os.path.lexists(path := Path(path)):
        raise RffmError(f"{path} exists already. Choose a new name, since nothing is overwritten")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    return path


@contextlib.contextmanager
def new_table(path: Path, columns: Sequence[str]) -> Iterator[Callable[[Sequence[object]], None]]:
    """Yield a function that adds a row to a new CSV file."""
    with path.open("x", newline="", encoding="utf-8", errors="surrogateescape") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        yield lambda row: writer.writerow(map(_cell, row))


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts as a formula does."""
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value
