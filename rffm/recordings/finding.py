"""Files, folders and globs to all the recordings in them."""

import functools
import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from rffm.errors import RecordingError
from rffm.recordings import headerless, sigmf
from rffm.recordings.datatype import Datatype
from rffm.recordings.opening import EXTENSIONS, REFUSED, Reader, recordings_in, warn_of
from rffm.recordings.recording import Recording

CAPTURES = (sigmf.META, sigmf.DATA, *headerless.DATATYPES, *headerless.UNTYPED, *itertools.chain(*EXTENSIONS, *REFUSED))
_MAYBE_BLUE = (".tmp", ".prm")  # other programs use these too
IGNORE = ".rffm-ignore"  # a folder that holds this is searched only where it is named itself
Paths = str | Path | Iterable[str | Path]


def find_recordings(
    paths: Paths, datatype: str | None = None, *, force: bool = False, skip: Iterable[Path] = ()
) -> list[Recording]:
    """Every recording of the files, folders and globs, each once. All files that cannot be read are listed together.

    `datatype` is for files that give no type of their own, or with `force` for all headerless and SigMF files.
    The files in `skip` are left out, under any name.
    """
    recordings, problems = survey(paths, datatype, force=force, skip=skip)
    if problems:
        raise RecordingError("\n".join(problems))
    warn_of(recordings)
    return recordings


def survey(
    paths: Paths, datatype: str | None = None, *, force: bool = False, skip: Iterable[Path] = ()
) -> tuple[list[Recording], list[str]]:
    """The recordings that can be read, in order of their paths, and a message for each file that cannot."""
    if datatype:
        Datatype.parse(datatype)  # one message, in place of one for each file
    problems: list[str] = []
    listed = [paths] if isinstance(paths, str | Path) else paths
    # Path.expanduser raises for an unknown user.
    files = {file for path in listed for file in _files(Path(os.path.expanduser(path)), problems)}  # noqa: PTH111
    held: dict[object, list[Recording]] = {}  # by their file of samples, to which several names can lead
    seen, skipped = set(), set(map(_identity, skip))
    for file in sorted(files, key=lambda file: (file.suffix != sigmf.META, str(file))):  # metadata claims its data
        if (identity := _identity(file)) in seen or (
            file.suffix == sigmf.DATA and file.with_suffix(sigmf.META) in files
        ):
            continue
        seen.add(identity)
        if identity in skipped:
            continue
        try:
            found = recordings_in(file, functools.partial(_datatype, file, datatype, force))
        except RecordingError as error:
            problems.append(str(error))
            continue
        seen.add(data := _identity(found[0].path))
        if (first := held.setdefault(data, found)) is not found and _meaning(first) != _meaning(found):
            problems.append(f"{file}: another file describes {found[0].path.name} differently. Keep one of them")
    recordings = itertools.chain(*(found for data, found in held.items() if data not in skipped))
    return sorted(recordings, key=lambda recording: str(recording.path)), sorted(set(problems))


def captures_in(path: Path) -> list[Path]:
    """The path if it is a capture, or those under it, which may be none. Nothing is opened as a recording."""
    problems: list[str] = []
    files = list(_captures(path, set(), problems))
    if problems:
        raise RecordingError("\n".join(problems))
    return files


def _meaning(recordings: list[Recording]) -> list[object]:
    return [(found.datatype, found.sample_rate, found.captures, found.annotations) for found in recordings]


def _datatype(file: Path, datatype: str | None, force: bool, reader: Reader) -> str | None:
    if reader is headerless.read_headerless:
        if datatype not in (None, "cu8") and not force and file.suffix.lower() == ".data":
            raise RecordingError(  # cu8 is only rtl_433's habit, and the datatype may be meant for other files
                f"`.data` usually holds cu8, and {datatype} was given for untyped files. Say which it is: "
                "give these files a source with a datatype of its own, or use --force"
            )
        return datatype if force or not headerless.datatype_of(file) else None
    return datatype if force and reader in (sigmf.read_pair, sigmf.read_archive) else None


def _identity(path: Path) -> object:
    """The same for every name and link of one file."""
    try:
        status = path.stat()
    except OSError:
        return path  # opening it will say why
    return status.st_dev, status.st_ino


def _files(path: Path, problems: list[str]) -> list[Path]:
    known = len(problems)
    if not os.path.lexists(path) and re.search(r"[*?[]", str(path)):
        matches = [Path(match).absolute() for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        matches = [x for x in matches if x.parent == path.absolute().parent or not os.path.lexists(x.parent / IGNORE)]
        visited: set[object] = set()
        files = [file for match in sorted(matches) for file in _captures(match, visited, problems)]
        # `*` passes over a README as a folder does, but `*.xyz` asks for files that we would not know as captures.
        if not files and re.fullmatch(r"\.\w+", path.suffix):
            files = matches
        lack = "no capture matches this pattern"
    elif os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises where a parent may not be searched)
        files, lack = list(_captures(path.absolute(), set(), problems, named=True)), "no capture is in this folder"
    else:
        return [path.absolute()]
    if not files and len(problems) == known:
        problems.append(f"{path}: {lack}. Captures end in .sigmf-meta, .cu8, .cs16, .cf32, .wav, .npy and the like")
    return files


def _captures(path: Path, visited: set[object], problems: list[str], named: bool = False) -> Iterator[Path]:
    """The path if it is a capture, or those under it."""
    try:
        if not path.is_dir():
            if _is_capture(path):
                yield path
        elif (identity := _identity(path)) not in visited and (named or not (path / IGNORE).exists()):
            visited.add(identity)  # links can form a loop
            for entry in sorted(path.iterdir(), key=str):
                if not entry.name.startswith("."):
                    yield from _captures(entry, visited, problems)
    except OSError as error:
        problems.append(f"{path}: {error.strerror}")


def _is_capture(path: Path) -> bool:
    name = path.name.lower()
    if name.endswith(_MAYBE_BLUE) and path.is_file():
        with path.open("rb") as file:
            return file.read(4) == b"BLUE"
    return re.sub(r"\.(gz|xz|bz2|zst|zip)$", "", name).endswith(CAPTURES)  # compressed ones are refused, not hidden
