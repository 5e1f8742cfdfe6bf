"""Files, folders and globs to all the recordings in them, with the one rule for which metadata wins."""

import glob
import itertools
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from rffm.errors import RecordingError, listed
from rffm.recordings import headerless, sigmf
from rffm.recordings.datatype import Datatype, Given
from rffm.recordings.opening import EXTENSIONS, REFUSED, recordings_in
from rffm.recordings.recording import Recording, RecordingWarning, short_names

CAPTURES = (sigmf.META, sigmf.DATA, *headerless.DATATYPES, *headerless.UNTYPED, *itertools.chain(*EXTENSIONS, *REFUSED))
_MAYBE_BLUE = (".tmp", ".prm")  # other programs use these too
IGNORE = ".rffm-ignore"  # a folder that holds this is searched only where it is named itself
Paths = str | Path | Recording | Iterable[str | Path | Recording]


class Survey(NamedTuple):
    recordings: list[Recording]  # in order of their paths, after those that were passed in
    problems: list[str]  # a message for each file that cannot be read
    notes: list[str]  # what the given values replaced, or did not

    def check(self, ignored: Iterable[Path] = ()) -> list[Recording]:
        """Raise the problems, but those of the ignored files; issue the warnings; and return the recordings."""
        prefixes = tuple(f"{path}: " for path in ignored)
        if problems := [text for text in self.problems if not text.startswith(prefixes)]:
            raise RecordingError("\n".join(problems))
        texts = [f"{recording.path}: {text}" for recording in self.recordings for text in recording.warnings]
        for text in dict.fromkeys([*texts, *self.notes]):
            warnings.warn(text, RecordingWarning, stacklevel=3)
        return self.recordings


def open_recording(
    path: str | Path,
    datatype: str | None = None,
    sample_rate: float | None = None,
    center_frequency: float | None = None,
    bandwidth: float | None = None,
    *,
    member: str | None = None,
    channel: int | None = None,
) -> Recording:
    """Open a recording without loading its samples. Arguments win over what the file says.

    Where a file holds several, `member` picks one of an archive or a variable, and `channel` a channel.
    """
    held = _open_alone(path := _absolute(path), datatype)
    picked = [
        recording
        for recording in held
        if member in (None, recording.member, Path(recording.member or "").name)
        and channel in (None, recording.channel or 0)
    ]
    if len(picked) != 1:
        parts = "; ".join(recording.part or "channel 0" for recording in held[:8]) + "; ..." * (len(held) > 8)
        problem = f"it holds {len(held):,} recordings" if picked else "it holds no such recording"
        raise RecordingError(
            f"{path}: {problem} (it has: {parts}). Pick one with member= or channel=, or use find_recordings for all"
        )
    return Survey(picked, [], []).check()[0].with_metadata(sample_rate, center_frequency, bandwidth)


def find_recordings(
    paths: Paths,
    datatype: str | None = None,
    sample_rate: float | None = None,
    center_frequency: float | None = None,
    bandwidth: float | None = None,
    *,
    force: bool | None = None,
    skip: Iterable[Path] = (),
) -> list[Recording]:
    """Return every recording of the files, folders and globs, each once. One error lists all unreadable files.

    A given value wins over what the files state. But if it fits some of them as they are, because they state none or
    the same, it is taken to be about those, and the others keep their own. A warning says what was replaced.
    `force=True` always replaces, and `force=False` never does. The files in `skip` are left out, under any name.
    """
    return survey(paths, datatype, sample_rate, center_frequency, bandwidth, force=force, skip=skip).check()


def survey(
    paths: Paths,
    datatype: str | None = None,
    sample_rate: float | None = None,
    center_frequency: float | None = None,
    bandwidth: float | None = None,
    *,
    force: bool | None = None,
    skip: Iterable[Path] = (),
) -> Survey:
    """Search as `find_recordings` does, and return its errors and warnings in place of raising them."""
    entries = [paths] if isinstance(paths, str | Path | Recording) else list(paths)
    named = [_absolute(entry) for entry in entries if not isinstance(entry, Recording)]
    parsed, missing, notes = Datatype.parse(datatype) if datatype else None, list[str](), list[str]()
    files, skipped = {file for path in named for file in _files(path, missing)}, set(map(identity, skip))
    if force is None and len(entries) == 1 and files == set(named) and not skipped:  # as open_recording
        try:
            recordings, problems, force = _open_alone(named[0], datatype) if named else [], [], True
        except RecordingError as error:
            recordings, problems = [], [str(error)]
    else:
        recordings, problems = _open_all(files, Given(parsed, bool(force)), skipped)
        if parsed and force is None and not any(x.datatype == parsed for x in recordings):
            declared = {x: {x.datatype.name} for x in recordings if x.format in _DECLARED}
            recordings, problems = _open_all(files, Given(parsed, True), skipped)
            notes += _note("datatype", parsed.name, declared, True)
            notes += _note("datatype", parsed.name, {x: {x.datatype.name} for x in recordings}, False)

    recordings = [*dict.fromkeys(entry for entry in entries if isinstance(entry, Recording)), *recordings]
    for name, value in {
        "sample_rate": sample_rate,
        "center_frequency": center_frequency,
        "bandwidth": bandwidth,
    }.items():
        if value is not None:
            parts = {x: x.captures if name == "center_frequency" else [x] for x in recordings}
            stated = {x: {getattr(part, name) for part in own} for x, own in parts.items()}
            replace = not any(own & {None, value} for own in stated.values()) if force is None else force
            notes += _note(name, value, stated, replace) if force is None else []
            recordings = [x.with_metadata(**{name: value}, replace=replace) for x in recordings]  # type: ignore[arg-type]
    return Survey(recordings, sorted({*missing, *problems}), notes)


_DECLARED = ("headerless", "SigMF", "URH")  # the formats whose datatype no header fixes


def _note(name: str, value: object, stated: dict[Recording, set], replaced: bool) -> list[str]:
    """Return a message on the recordings that state something other than the given value, if there are any."""
    names = short_names(stated)
    others = [f"{names[x]} ({min(rest)})" for x, own in stated.items() if (rest := own - {None, value})]
    effect = "replaces what these state" if replaced else "is not used for these, which state their own"
    advice = "" if replaced else ". To replace that, give them by themselves"
    return [f"the given {name}, {value}, {effect}: {listed(others, 5)}{advice}"] if others else []


def _absolute(path: str | Path) -> Path:
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111  (Path.expanduser raises for an unknown user)


def _open_alone(path: Path, datatype: str | None) -> list[Recording]:
    """A datatype for one named file can be meant for no other, so it replaces even a WAV or BLUE header's."""
    parsed = Datatype.parse(datatype) if datatype else None
    held = recordings_in(path, Given(parsed, True, True))
    if parsed and held[0].datatype != parsed:
        raise RecordingError(f"{path}: its array is {held[0].datatype.name}, not {datatype}. Give no datatype")
    return held


def _open_all(files: set[Path], given: Given, skipped: set[object]) -> tuple[list[Recording], list[str]]:
    held: dict[object, list[Recording]] = {}  # by their file of samples, to which several names can lead
    seen, problems = set(skipped), []
    for file in sorted(files, key=lambda file: (file.suffix != sigmf.META, str(file))):  # metadata claims its data
        if (key := identity(file)) in seen or (file.suffix == sigmf.DATA and file.with_suffix(sigmf.META) in files):
            continue
        seen.add(key)
        try:
            found = recordings_in(file, given)
        except RecordingError as error:
            problems.append(str(error))
            continue
        seen.add(data := identity(found[0].path))
        if (first := held.setdefault(data, found)) is not found and _meaning(first) != _meaning(found):
            problems.append(f"{file}: another file describes {found[0].path.name} differently. Keep one of them")
    recordings = itertools.chain(*(found for data, found in held.items() if data not in skipped))
    return sorted(recordings, key=lambda recording: str(recording.path)), problems


def captures_in(path: Path) -> list[Path]:
    """The path if it is a capture, or those under it, which may be none. Nothing is opened as a recording."""
    problems: list[str] = []
    files = list(_captures(path, set(), problems))
    if problems:
        raise RecordingError("\n".join(problems))
    return files


def _meaning(recordings: list[Recording]) -> list[object]:
    return [(found.datatype, found.sample_rate, found.captures, found.annotations) for found in recordings]


def identity(path: Path) -> object:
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
        elif (key := identity(path)) not in visited and (named or not (path / IGNORE).exists()):
            visited.add(key)  # links can form a loop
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
