"""The recordings under a path, and whether their folders or their own labels give their classes."""

import os
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from rffm.errors import ArgumentError, RecordingError, listed
from rffm.recordings import Recording, RecordingWarning
from rffm.recordings.finding import captures_in, identity, survey
from rffm.recordings.sigmf import tidy

Labels = Literal["folders", "annotations"]
FORMS = "Give a folder with a folder for each class, SigMF with labelled annotations, or a RadioML file"
SETS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}


def find_classes(
    path: str | Path, datatype: str | None, labels: Labels | None, sample_rate: float | None = None
) -> dict[Recording, str | None]:
    """Each recording with the name of its class folder, or with None where its own labels count."""
    if labels not in (None, "folders", "annotations"):
        raise ArgumentError(f'labels must be "folders", "annotations" or None, not {labels!r}')
    root = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111
    loose, files = _entries(root) if os.path.isdir(root) else ([root], {})  # noqa: PTH112
    entries = [*loose, *(folder for folder in files if files[folder])] or [root]
    found = survey(entries, datatype, sample_rate)
    folders: dict[Path, list[Recording]] = {}
    for recording in found.recordings:
        if (folder := next((x for x in recording.path.parents if x in files), None)) is not None:
            folders.setdefault(folder, []).append(recording)
    if (labels or _choose(folders, found.recordings)) == "folders":
        found.check(ignored=loose)
        if not folders:
            raise RecordingError(f"{root}: it holds no class folder with captures in it")
        if labels is None and len(folders) > 1 and {folder.name.lower() for folder in folders} <= SETS:
            raise RecordingError(
                f"{root}: {listed([folder.name for folder in folders])} look like the parts of a split, and not like "
                'classes. Give one of them. If they are classes, set labels to "folders"'
            )
        _warn(root, "these folders hold no capture, and are no classes", [f.name for f in files if f not in folders])
        _warn(root, "these files are in no class folder, and are left out", [file.name for file in loose])
        _check_links(files)
        return _by_folder(folders, warn=labels is None)

    found.check()
    if not (labelled := [recording for recording in found.recordings if _labels(recording)]):
        raise RecordingError(f"{root}: nothing in it has a label. {FORMS}")
    _warn(root, "these recordings have no labels, and are left out", [x for x in found.recordings if not _labels(x)])
    if labels is None and len(folders) > 1:
        _warn(root, "the annotations give the classes, and not the names of the folders", [f.name for f in folders])
    return dict.fromkeys(labelled)


def _entries(root: Path) -> tuple[list[Path], dict[Path, list[Path]]]:
    """The captures that lie in the folder itself, and those under each of its folders."""
    try:
        entries = sorted(x for x in root.iterdir() if not x.name.startswith(".") and x.name != "__MACOSX")
    except OSError as error:
        raise RecordingError(f"{root}: {error.strerror}") from error
    files = {entry: captures_in(entry) for entry in entries}
    folders = {entry: found for entry, found in files.items() if entry.is_dir()}
    return [entry for entry, found in files.items() if found and entry not in folders], folders


def _labels(recording: Recording) -> set[str]:
    if recording.examples:
        return set(recording.examples.classes)
    return {annotation.label for annotation in recording.annotations if annotation.label}


def _choose(folders: dict[Path, list[Recording]], found: list[Recording]) -> Labels:
    """Folders are classes, unless the labels in the files show that they are something else, such as days."""
    labels = [[_labels(recording) for recording in recordings] for recordings in folders.values()]
    loose = set(found).difference(*folders.values())
    if not folders or (len(folders) == 1 and any(map(_labels, loose))):
        return "annotations"
    mixed = any(len(set().union(*sets)) > 1 for sets in labels)
    return "annotations" if mixed and all(map(any, labels)) else "folders"


def _by_folder(folders: dict[Path, list[Recording]], warn: bool) -> dict[Recording, str | None]:
    classes: dict[Recording, str | None] = {}
    for folder, recordings in folders.items():
        for recording in recordings:
            if recording.examples:
                raise RecordingError(f"{recording}: a RadioML file has classes of its own. Give it by itself")
            classes[recording] = tidy(folder.name)
    if warn:
        pairs = ((label, str(name)) for recording, name in classes.items() for label in _labels(recording))
        passed = sorted({label for label, name in pairs if label.casefold() != name.casefold()})
        _warn(next(iter(folders)).parent, "the folders give the classes, and not these labels of annotations", passed)
    return classes


def _check_links(files: dict[Path, list[Path]]) -> None:
    owners: dict[object, tuple[Path, Path]] = {}
    for folder, paths in files.items():
        for path in paths:
            if (first := owners.setdefault(identity(path), (folder, path)))[0] != folder:
                raise RecordingError(f"{first[1]} and {path} are one file, in two classes. Remove one of the links")


def _warn(root: Path, text: str, names: Collection[object]) -> None:
    if names:
        warnings.warn(f"{root}: {text}: {listed(names, 5)}", RecordingWarning, stacklevel=4)
