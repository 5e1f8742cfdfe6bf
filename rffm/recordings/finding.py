"""Files, folders and globs to all the recordings in them, with the one rule for which metadata wins."""

import glob
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rffm.errors import RecordingError, listed
from rffm.recordings import sigmf
from rffm.recordings.datatype import Datatype, Given
from rffm.recordings.opening import is_capture, may_be_capture, recordings_in
from rffm.recordings.recording import Recording, RecordingWarning, short_names
from rffm.recordings.screening import NoSamplesError

IGNORE = ".rffm-ignore"  # a folder that holds this is searched only where it is named itself
_DECLARED = ("headerless", "SigMF", "URH")  # the formats whose datatype no header fixes
_SIDECARS = (*sigmf.METAS, ".hdr", ".txt")  # beside a capture of the same stem, these are its metadata
_REPLACES = "replaces what these state"
_UNKNOWN = "To read such files, name them, as in '*.xyz', and give their datatype"
Paths = str | Path | Recording | Iterable[str | Path | Recording]


class Survey(NamedTuple):
    recordings: list[Recording]  # in order of their paths, after those that were passed in
    problems: list[str]  # a message for each file that cannot be read
    notes: list[str]  # what the given values replaced, and which skipped files look like captures
    skipped: Sequence[Path] = ()  # all the files that a search came across and did not use, but hidden ones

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
    held = _open_alone(path := absolute(path), datatype)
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

    A given value replaces what the files state, and a warning lists them. The exception is a datatype that already
    fits some of the files, since they state none or the same: the others keep their own, unless `force` is True.
    With `force=False`, given values only fill in what is unknown. The files in `skip` are left out, under any name.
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
    named = [absolute(entry) for entry in entries if not isinstance(entry, Recording)]
    parsed, search, notes = Datatype.parse(datatype) if datatype else None, _Search(skip), list[str]()
    files = {file for path in named for file in search.files_of(path)}
    if force is None and len(entries) == 1 and files == set(named) and not search.taken:
        force, found = True, Survey([], [], [])  # as open_recording does
        try:
            found.recordings.extend(x for path in named for x in _open_alone(path, datatype))
        except RecordingError as error:
            found.problems.append(str(error))
    else:
        found = search.open(files, Given(parsed, bool(force)))
    if parsed and force is None and not any(x.datatype == parsed for x in found.recordings):
        notes += _note("datatype", parsed.name, _REPLACES, [x for x in found.recordings if x.format in _DECLARED])
        found = search.open(files, Given(parsed, True))
        notes += _note("datatype", parsed.name, "is not used for these, whose header fixes theirs", found.recordings)

    recordings = [*dict.fromkeys(entry for entry in entries if isinstance(entry, Recording)), *found.recordings]
    values = {"sample_rate": sample_rate, "center_frequency": center_frequency, "bandwidth": bandwidth}
    for name, value in values.items():
        notes += _note(name, value, _REPLACES, recordings) if force is None and value is not None else []
    replace = force is not False
    recordings = [x.with_metadata(sample_rate, center_frequency, bandwidth, replace=replace) for x in recordings]
    return Survey(recordings, sorted({*search.problems, *found.problems}), [*found.notes, *notes], found.skipped)


def _note(name: str, value: object, effect: str, recordings: list[Recording]) -> list[str]:
    """Return a message on the recordings that state something other than the given value, if there are any."""
    stated = ((x, getattr(part, name, None)) for x in recordings for part in (x, *x.captures))
    others = {x: text for x, own in stated if (text := getattr(own, "name", own)) not in (None, value)}
    names = [f"{text} ({others[x]})" for x, text in short_names(others).items()]
    return [f"the given {name}, {value}, {effect}: {listed(names, 5)}"] if names else []


def absolute(path: str | Path) -> Path:
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111  (Path.expanduser raises for an unknown user)


def _open_alone(path: Path, datatype: str | None) -> list[Recording]:
    """Open one named file. A datatype can be meant for no other, so it replaces even a WAV or BLUE header's."""
    parsed = Datatype.parse(datatype) if datatype else None
    held = recordings_in(path, Given(parsed, True, True))
    if parsed and held[0].datatype != parsed:
        raise RecordingError(f"{path}: its array is {held[0].datatype.name}, not {datatype}. Give no datatype")
    return held


class _Search:
    """Walks folders and globs, and keeps account of what it does not take."""

    def __init__(self, taken: Iterable[Path] = ()) -> None:
        self.taken, self.others, self.problems = set(map(identity, taken)), set[Path](), list[str]()

    def files_of(self, path: Path) -> list[Path]:
        known, before = len(self.problems), len(self.others)
        if not os.path.lexists(path) and re.search(r"[*?[]", str(path)):
            matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
            matches = [x for x in matches if x.parent == path.parent or not os.path.lexists(x.parent / IGNORE)]
            visited: set[object] = set()
            files = [file for match in matches for file in self.walk(match, visited)]
            # `*` skips a README as a folder does, but `*.xyz` asks for files that are not known as captures.
            if not files and re.fullmatch(r"\.\w+", path.suffix):
                files = matches
            lack = "no capture matches this pattern"
        elif os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises where a parent may not be searched)
            files, lack = list(self.walk(path, set(), named=True)), "no capture is in this folder"
        else:
            return [path]
        if not files and len(self.problems) == known:
            others = f", among {len(self.others) - before:,} files" * (len(self.others) > before)
            self.problems.append(
                f"{path}: {lack}{others}. Captures end in .sigmf-meta, .cu8, .cs16, .cf32, .wav, .npy and the like. "
                f"{_UNKNOWN}"
            )
        return files

    def walk(self, path: Path, visited: set[object], named: bool = False) -> Iterator[Path]:
        """Yield the path if it is a capture, or those under it."""
        try:
            if not path.is_dir():
                if is_capture(path):
                    yield path
                else:
                    self.others.add(path)
            elif not named and (path / IGNORE).exists():
                self.others.add(path)
            elif (key := identity(path)) not in visited:
                visited.add(key)  # links can form a loop
                for entry in sorted(path.iterdir(), key=str):
                    if not entry.name.startswith("."):
                        yield from self.walk(entry, visited)
        except OSError as error:
            self.problems.append(f"{path}: {error.strerror}")

    def open(self, files: set[Path], given: Given) -> Survey:
        held: dict[object, list[Recording]] = {}  # by their file of samples, to which several names can lead
        seen, problems, no_samples = set(self.taken), [], {}
        for file in sorted(files, key=lambda file: (file.suffix != sigmf.META, str(file))):  # metadata claims its data
            if (key := identity(file)) in seen or (file.suffix == sigmf.DATA and file.with_suffix(sigmf.META) in files):
                continue
            seen.add(key)
            try:
                found = recordings_in(file, given)
            except NoSamplesError as error:
                no_samples[file] = error
                continue
            except RecordingError as error:
                problems.append(str(error))
                continue
            seen.add(data := identity(found[0].path))
            if (first := held.setdefault(data, found)) is not found and _meaning(first) != _meaning(found):
                problems.append(f"{file}: another file describes {found[0].path.name} differently. Keep one of them")
        kept = (recording for data, found in held.items() if data not in self.taken for recording in found)
        recordings = sorted(kept, key=lambda recording: str(recording.path))
        if not held:
            return Survey([], problems or [*map(str, no_samples.values())], [])

        used = {x.path.parent / x.examples.source for x in recordings if x.examples and x.examples.source}
        others = sorted(file for file in self.others - used if identity(file) not in seen)
        stems = {stem for x in recordings for stem in (x.path, x.path.with_suffix(""))}
        others = [x for x in others if x.with_suffix("") not in stems or x.suffix.lower() not in _SIDECARS]
        skipped = [*others, *(file for file, error in no_samples.items() if error.reason)]
        groups = {f"an unknown format, but may hold samples. {_UNKNOWN}": [*filter(may_be_capture, others)]}
        for file, cause in no_samples.items():
            groups.setdefault(cause.reason, []).append(file)
        notes = [
            f"the search skipped {len(skipped):,} file{'s' * (len(skipped) != 1)}; "
            f"{listed(short_names(group).values(), 10)}: {reason}"
            for reason, group in groups.items()
            if reason and group
        ]
        return Survey(recordings, problems, notes, skipped)


def captures_in(path: Path) -> list[Path]:
    """Return the path if it is a capture, or those under it. Nothing is opened as a recording."""
    return list(_Search().walk(path, set()))


def _meaning(recordings: list[Recording]) -> list[object]:
    return [(found.datatype, found.sample_rate, found.captures, found.annotations) for found in recordings]


def identity(path: Path) -> object:
    """Return a value that is the same for every name and link of one file."""
    try:
        status = path.stat()
    except OSError:
        return path  # opening it will say why
    return status.st_dev, status.st_ino
