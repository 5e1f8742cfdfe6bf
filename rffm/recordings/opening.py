"""Which files are recordings, and which format reads each."""

import dataclasses
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from rffm.errors import RecordingError
from rffm.recordings import headerless, sigmf
from rffm.recordings.recording import Recording

# Captures that we cannot read. Passing over them would hide data, so they are refused.
CONTAINERS = (".wav", ".npy", ".npz", ".mat", ".h5", ".hdf5", ".pkl", ".coco", ".blue", ".cdif", ".prm", ".sigmf")
ARCHIVES = (".sigmf.gz", ".sigmf.xz", ".sigmf.zip")
CAPTURES = (sigmf.META, sigmf.DATA, *headerless.DATATYPES, *headerless.UNTYPED, *CONTAINERS, *ARCHIVES)


def open_recording(
    path: str | Path,
    datatype: str | None = None,
    sample_rate: float | None = None,
    center_frequency: float | None = None,
    bandwidth: float | None = None,
) -> Recording:
    """Open a SigMF pair or a headerless file, without reading its samples. Arguments win over what the file says."""
    path = Path(path).absolute()
    try:
        for name, value in ("sample_rate", sample_rate), ("bandwidth", bandwidth):
            if value is not None and not 0 < value < math.inf:
                raise RecordingError(f"{name} must be a positive number of Hz, not {value}")
        if center_frequency is not None and not math.isfinite(center_frequency):
            raise RecordingError(f"center_frequency must be a number of Hz, not {center_frequency}")
        recording = _open(path, datatype)
    except OSError as error:
        other = "" if error.filename in (None, str(path)) else f": {Path(error.filename).name}"
        raise RecordingError(f"{path}: {error.strerror}{other}") from error
    except RecordingError as error:
        raise RecordingError(f"{path}: {error}") from error
    captures = recording.captures
    if center_frequency is not None:
        captures = tuple(capture._replace(center_frequency=center_frequency) for capture in captures)
    sample_rate = sample_rate or recording.sample_rate
    return dataclasses.replace(recording, captures=captures, sample_rate=sample_rate, bandwidth=bandwidth)


def _open(path: Path, datatype: str | None) -> Recording:
    if path.suffix in (sigmf.META, sigmf.DATA):
        return sigmf.open_sigmf(path, datatype)
    if _described(path):
        return sigmf.open_sigmf(path, datatype)
    if path.name.lower().endswith(CONTAINERS + ARCHIVES):
        raise RecordingError(headerless.NOT_READ)
    return headerless.open_headerless(path, datatype)


def _described(path: Path) -> bool:
    """Whether SigMF metadata of the same stem names this file as its dataset."""
    return path.is_file() and path.with_suffix(sigmf.META).is_file() and sigmf.dataset_of(path) == path.name


def find_recordings(paths: Iterable[str | Path], datatype: str | None = None) -> list[Recording]:
    """Open the files, and every capture under the folders, each once. All that cannot be read are listed together.

    `datatype` is for files that do not give their own.
    """
    files = dict.fromkeys(file for path in paths for file in _files(Path(path).absolute()))
    recordings: dict[object, Recording] = {}
    problems = []
    for file in sorted(files, key=lambda file: (file.suffix != sigmf.META, file)):  # metadata claims its data first
        if _identity(file) in recordings or (file.suffix == sigmf.DATA and file.with_suffix(sigmf.META) in files):
            continue
        # `.data` means cu8 only by rtl_433's habit, so the user's word wins there too.
        typed = file.suffix.lower() in {sigmf.META, sigmf.DATA, *headerless.DATATYPES} - {".data"}
        try:
            recording = open_recording(file, None if typed or _described(file) else datatype)
            recordings.setdefault(_identity(recording.path), recording)
        except RecordingError as error:
            problems.append(str(error))
    if problems:
        raise RecordingError("\n".join(problems))
    return list(recordings.values())


def _identity(path: Path) -> object:
    """The same for every name and link of one file."""
    return (status.st_dev, status.st_ino) if path.exists() and (status := path.stat()) else path


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (files := list(_captures_under(path, set()))):
        raise RecordingError(
            f"{path}: no SigMF pair or headerless I/Q file (.cu8, .cs16, .cf32, ...) is in this folder"
        )
    return files


def _captures_under(folder: Path, visited: set[object]) -> Iterator[Path]:
    visited.add(_identity(folder))
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise RecordingError(f"{folder}: {error.strerror}") from error
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if not entry.is_dir():
            if entry.name.lower().endswith(CAPTURES):
                yield Path(entry)
        elif _identity(Path(entry)) not in visited:
            yield from _captures_under(Path(entry), visited)
