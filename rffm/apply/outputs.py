"""Where results go. Nothing that exists is ever overwritten."""

import contextlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rffm.errors import RffmError


def unused(path: Path, ending: str = "") -> Path:
    """`path` with the ending, or else with the first number before it that makes a new name."""
    numbers = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    return next(new for n in numbers if not os.path.lexists(new := path.with_name(f"{path.name}{n}{ending}")))


def beside(model: Path, ending: str) -> Path:
    """A new name next to a classifier or a run."""
    model = Path(os.path.abspath(model))  # noqa: PTH100  # it resolves "." and "..", and no links
    return unused(model.with_name(model.name if model.is_dir() else model.stem), ending)


def claim_file(path: str | Path) -> Path:
    """Fail before the work, and not after it, if the file exists or could not be made."""
    if os.path.lexists(path := Path(path)):
        raise RffmError(f"{path} exists already. Choose a new name, since nothing is overwritten")
    with _named(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    return path


@contextlib.contextmanager
def new_folder(path: str | Path) -> Iterator[Path]:
    """A new or empty folder. If the work fails, what it wrote is taken away, so that no part passes for the whole."""
    with _named(path := Path(path)):
        if (existed := os.path.lexists(path)) and (not path.is_dir() or any(path.iterdir())):
            raise RffmError(f"{path} exists and is not an empty folder. Choose a new one, since nothing is overwritten")
        path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".", path) as partial:
            try:
                yield Path(partial)
            except BaseException:
                shutil.rmtree(partial)
                if not existed and not any(path.iterdir()):
                    path.rmdir()
                raise
            for file in list(Path(partial).iterdir()):
                file.rename(path / file.name)


def as_text(value: object) -> str:
    """For a cell of a CSV file: a spreadsheet would run text that starts as a formula does."""
    text = str(value)
    return f"'{text}" if text.startswith(tuple("=+-@\t\r")) else text


@contextlib.contextmanager
def _named(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RffmError(f"{path} could not be written: {error.strerror or error}") from error
