"""Writing files: whole or not at all, under a free name, and with a failure that names the path."""

import contextlib
import errno
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from rffm.errors import RffmError

PARTIAL = ".rffm-partial"  # ends the name of a folder that a killed writer leaves behind


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RffmError(f"{path} could not be written: {getattr(error, 'strerror', None) or error}") from error


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A place to write to. The file appears at `path` only once it is whole and on disk."""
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
    """A new path, with a number after the stem if it needs one."""
    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    paths = (folder / f"{stem}{suffix}" for stem in stems)
    return next(itertools.filterfalse(os.path.lexists, paths))


def check_folder(path: Path) -> None:
    """Fail unless the folder is new or empty."""
    with writing(path):
        if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
            raise RffmError(f"{path} exists and is not an empty folder. Choose a new one, since nothing is overwritten")


@contextlib.contextmanager
def new_folder(path: str | Path) -> Iterator[Path]:
    """A new or empty folder. If the work fails, what it wrote is taken away, so that no part passes for the whole."""
    check_folder(path := Path(path))
    with writing(path):
        existed = path.exists()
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
