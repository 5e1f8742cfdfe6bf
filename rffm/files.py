"""Writing files: completely or not at all, under a free name, and with a failure that names the path."""

import contextlib
import csv
import errno
import fcntl
import itertools
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from safetensors import SafetensorError

from rffm.errors import RffmError

PARTIAL = ".rffm-partial"  # ends the name of a folder that a killed writer leaves behind
LOCK = ".lock"
STAGED, MOVING = "staged", "moving.json"  # in a new folder's PARTIAL: its files, and their names once all are written
FORMULA_STARTS = tuple("=+-@\t\r")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RffmError(f"{path} could not be written: {getattr(error, 'strerror', None) or error}") from error


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a path to write to. The file appears at `path` only once it is complete and on disk."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(PARTIAL, ".", path.parent) as folder:  # safetensors adds a file of its own
            yield (partial := Path(folder, "file"))
            (usual := Path(folder, "usual")).touch()
            with contextlib.suppress(OSError):  # some file systems have no modes
                shutil.copymode(usual, partial)  # safetensors makes it private, whatever the umask
            sync(partial)
            partial.replace(path)
        sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def unused(folder: Path, stem: str, suffix: str = "") -> Path:
    """Return a new path, with a number after the stem if it needs one."""
    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    paths = (folder / f"{stem}{suffix}" for stem in stems)
    return next(itertools.filterfalse(os.path.lexists, paths))


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create the folder, and hold its lock. The system lifts the lock when its process ends, however it ends."""
    with contextlib.ExitStack() as files:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            fcntl.flock(files.enter_context((folder / LOCK).open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RffmError(f"{folder} is in use by another run that is still going") from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise RffmError(f"{folder} cannot be the run's folder: {error.strerror}") from error
            text = "%s is on a file system without locks, so a second run there would go unnoticed"
            logging.getLogger("rffm").warning(text, folder)
        yield


def check_folder(path: Path) -> None:
    """Fail unless the folder is new or empty, but for what an unfinished `new_folder` has put there."""
    with writing(path):
        if os.path.lexists(path) and (not path.is_dir() or {*path.iterdir()} - {path / PARTIAL, *_half_moved(path)}):
            raise RffmError(f"{path} exists and is not an empty folder. Choose a new one, since nothing is overwritten")


@contextlib.contextmanager
def new_folder(path: str | Path) -> Iterator[Path]:
    """Yield a hidden folder to write in, whose files then move to `path`, which must be new or empty.

    So no part passes for the whole. A failure removes what was written, and the next call removes what a kill left.
    """
    check_folder(path := Path(path))
    partial, existed = path / PARTIAL, path.exists()
    with writing(path), contextlib.ExitStack() as cleanup:
        partial.mkdir(parents=True, exist_ok=True)
        with locked(partial):
            if not existed:
                cleanup.callback(lambda: None if any(path.iterdir()) else path.rmdir())
            cleanup.callback(shutil.rmtree, partial, ignore_errors=True)  # NFS keeps an open file, so unlock first
            _discard(path)
            try:
                check_folder(path)  # another writer may have finished in the meantime
                (partial / STAGED).mkdir()
                yield partial / STAGED
                names = [file.name for file in (partial / STAGED).iterdir()]
                with atomically(partial / MOVING) as listing:
                    listing.write_text(json.dumps(names))
                for name in names:
                    (partial / STAGED / name).rename(path / name)
            finally:
                _discard(path)


def _half_moved(path: Path) -> list[Path]:
    """Return the files that `new_folder` had moved to `path`, if it stopped before the last."""
    listing, staged = path / PARTIAL / MOVING, path / PARTIAL / STAGED
    waiting = {file.name for file in staged.glob("*")}
    if not (waiting and listing.exists()):
        return []
    moved = set(json.loads(listing.read_text())) - waiting
    return [file for file in path.iterdir() if file.name in moved]


def _discard(path: Path) -> None:
    """Remove an unfinished result, in an order that may itself be interrupted."""
    for file in _half_moved(path):
        file.rename(path / PARTIAL / STAGED / file.name)
    (path / PARTIAL / MOVING).unlink(missing_ok=True)
    shutil.rmtree(path / PARTIAL / STAGED, ignore_errors=True)


def beside(model: Path, ending: str, suffix: str = "") -> Path:
    """Return a new name next to a classifier or a run, or in the current folder where that place is read-only."""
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
    """Return the value, quoted if it is text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value
