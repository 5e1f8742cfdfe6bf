"""The recordings under a path, and whether a table, their folders or their own labels give their classes."""

import os
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal

import numpy as np

from rffm.errors import ArgumentError, RecordingError, listed
from rffm.recordings import Recording, RecordingWarning, arrays, labels, short_names
from rffm.recordings.finding import Survey, absolute, captures_in, identity, survey
from rffm.recordings.labels import LABEL, SPLITS, Row, rank, split_of, tidy
from rffm.recordings.opening import is_capture

Labels = Literal["folders", "annotations"]
Classes = dict[Recording, str | None]
FORMS = (
    "Give a folder with a folder for each class, SigMF with labelled annotations, a CSV with the columns `file` and "
    "`label`, or an array of examples with an array or a CSV named `labels`"
)


def find_classes(
    path: str | Path, datatype: str | None, labels: Labels | None, sample_rate: float | None = None
) -> Classes:
    """Return each recording with the class that a folder or a table gives it, or with None where its own labels count.

    Of a file that holds the parts of a split, `path` names one, as in `set.npz/train`.
    """
    if labels not in (None, "folders", "annotations"):
        raise ArgumentError(f'labels must be "folders", "annotations" or None, not {labels!r}')
    root, part = absolute(path), None
    if os.path.isfile(root.parent):  # noqa: PTH113  (Path.is_file raises where a parent may not be searched)
        root, part = root.parent, root.name.lower()
    if labels is None and (table := _table(root)):
        return _by_table(root, *table, part, datatype, sample_rate)

    found, folders = survey(root, datatype, sample_rate), dict[Path, list[Recording]]()
    for recording in found.recordings:
        if root in recording.path.parent.parents:
            folders.setdefault(root / recording.path.relative_to(root).parts[0], []).append(recording)
    if (labels or _choose(folders, found.recordings)) == "folders":
        return _by_folder(root, found, folders, chosen=labels is not None)
    if not (labelled := [recording for recording in found.check() if _labels(recording)]):
        raise RecordingError(f"{root}: nothing in it has a label. {FORMS}")
    labelled = _one_part(root, part, labelled)
    _warn(root, "these recordings have no labels, and are left out", [x for x in found.recordings if not _labels(x)])
    if labels is None and len(folders) > 1:
        _warn(root, "the annotations give the classes, and not the names of the folders", [f.name for f in folders])
    return dict.fromkeys(labelled)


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


def _by_folder(root: Path, found: Survey, folders: dict[Path, list[Recording]], chosen: bool) -> Classes:
    entries = [x for x in sorted(root.glob("[!.]*")) if x.name != "__MACOSX"]
    files = {entry: captures_in(entry) for entry in entries}
    found.check(ignored=(loose := [entry for entry in entries if files[entry] == [entry]]))
    if not folders:
        raise RecordingError(f"{root}: it holds no class folder with captures in it")
    if not chosen and len(folders) > 1 and {folder.name.lower() for folder in folders} <= set(SPLITS):
        raise RecordingError(
            f"{root}: {listed([folder.name for folder in folders])} look like the parts of a split, and not like "
            'classes. Give one of them. If they are classes, set labels to "folders"'
        )
    _check_links((file, entry.name) for entry in entries if entry not in loose for file in files[entry])
    empty = [entry.name for entry in entries if entry.is_dir() and entry not in folders]
    _warn(root, "these folders hold no capture, and are no classes", empty)
    _warn(root, "these files are in no class folder, and are left out", [file.name for file in loose])
    classes = _check_examples({x: tidy(folder.name) for folder, recordings in folders.items() for x in recordings})
    if not chosen:
        pairs = ((label, str(name)) for recording, name in classes.items() for label in _labels(recording))
        unused = sorted({label for label, name in pairs if label.casefold() != name.casefold()})
        _warn(root, "the folders give the classes, and not these labels of annotations", unused)
    return classes


def _table(root: Path) -> tuple[Path, list[Row]] | None:
    """Return the table of labels that the path is, or the one table of files and labels that lies in the folder."""
    try:
        if os.path.isfile(root) and root.suffix.lower() in labels.TABLES:  # noqa: PTH113
            return root, _with_files(root, labels.read_table(root, required=True))
        paths = labels.tables_in(root) if os.path.isdir(root) else []  # noqa: PTH112
        tables = {path: rows for path in paths if (rows := _with_files(path, labels.read_table(path))) and rows[0].file}
    except OSError as error:
        raise RecordingError(f"{error.filename}: {error.strerror}") from error
    except RecordingError as error:
        fix = '; or, to do without it, set labels to "folders"' * root.is_dir()
        raise RecordingError(f"{root if root.is_dir() else root.parent}: {error}{fix}") from error
    for path, rows in list(tables.items()):  # a mere list of contents does not win over class folders
        pairs = {(row.file.removeprefix("./").partition("/")[0], row.label) for row in rows if "/" in row.file}
        in_folders = len({top for top, _ in pairs}) > 1 and not any(row.split or split_of(row.file) for row in rows)
        if in_folders and rank(path.stem, LABEL) is None:
            del tables[path]
            other = sorted({label for top, label in pairs if top.casefold() != label.casefold()})
            _warn(root, f"the folders give the classes. Give {path.name} itself to use its labels", other)
    if len(tables) > 1:
        raise RecordingError(f"{root}: {listed([x.name for x in tables])} all give files and labels. Give one of them")
    return next(iter(tables.items()), None)


def _with_files(table: Path, rows: list[Row]) -> list[Row]:
    """Return the rows, with their `id` as their file if every id is the stem of a capture."""
    keys = {row.key for row in rows if not row.file}
    if any(keys) and keys <= {x.stem for x in captures_in(table.parent)}:
        return [row._replace(file=row.key) for row in rows]
    return rows


def _by_table(
    root: Path, table: Path, rows: list[Row], part: str | None, datatype: str | None, rate: float | None
) -> Classes:
    if not rows:
        raise RecordingError(f"{table}: it has no rows of labels. {FORMS}")
    files = _locate(table, rows) if rows[0].file else {}
    if len(files) < len(rows):  # they may be the rows of examples in arrays
        found = survey(files or _beside([table]), datatype, rate)
        if own := [x for x in found.recordings if x.examples and x.examples.source == table.name]:
            return dict.fromkeys(_one_part(table, part, found._replace(recordings=own).check()))
        if not files:
            found.check()
            raise RecordingError(f"{table}: it has no `file` column, and is named for no array beside it. {FORMS}")
    if late := [row.line for row in rows if row.start > 0]:
        raise RecordingError(
            f"{table}: line {late[0]:,} labels a part of a file, by its start. Use SigMF annotations for that, or "
            "remove the column if each label is for a whole file"
        )
    for file, same in files.items():
        if len({row.label for row in same}) > 1:
            raise RecordingError(
                f"{table}: lines {listed([row.line for row in same], 5)} give {file.name} different labels. Keep one; "
                "to label parts of a file, use SigMF annotations"
            )
    splits = {file: same[0].split or split_of(same[0].file.rpartition("/")[0]) for file, same in files.items()}
    _check_part(table, part, set(splits.values()))
    classes = _of_files(table, {x: same[0] for x, same in files.items() if part in (None, splits[x])}, datatype, rate)
    known = {os.path.realpath(file.with_suffix("")) for file in files}  # one name stands for both of a SigMF pair
    present = _beside(files) if root == table else captures_in(root)
    unlisted = [file for file in present if os.path.realpath(file.with_suffix("")) not in known]
    _warn(table, "it does not list these captures, which are left out", short_names(unlisted).values())
    return classes


def _beside(files: Iterable[Path]) -> list[Path]:
    """Return the captures in the files' own folders. A table may lie above a large tree that is not its concern."""
    entries = (entry for folder in {file.parent for file in files} for entry in folder.glob("[!.]*"))
    return sorted(entry for entry in entries if entry.is_file() and is_capture(entry))


def _of_files(table: Path, rows: dict[Path, Row], datatype: str | None, rate: float | None) -> Classes:
    names, indices = labels.encode(np.array([row.label for row in rows.values()]), table.name)
    rows = {file: row._replace(label=names[index]) for (file, row), index in zip(rows.items(), indices, strict=True)}
    _check_links((file, row.label) for file, row in rows.items())
    by_path = {file.with_suffix(""): row for file, row in rows.items()} | rows  # a row may name the metadata
    found, stated = survey(rows, datatype), {}
    for x in found.recordings:
        if (row := by_path.get(x.path) or by_path.get(x.path.with_suffix(""))) is None:
            raise RecordingError(f"{table}: it names the metadata of {x.path.name}. Name the data file")
        stated[x.with_metadata(row.sample_rate, origin=table.name, replace=False)] = row.label
    given = survey(stated, None, rate)
    recordings = Survey(given.recordings, found.problems, [*found.notes, *given.notes]).check()
    return _check_examples(dict(zip(recordings, stated.values(), strict=True)))


def _locate(table: Path, rows: list[Row]) -> dict[Path, list[Row]]:
    """Return the rows of each file. A row gives a path from the table's folder, or a name that one capture has."""
    by_text: dict[str, list[Row]] = {}
    for row in rows:
        by_text.setdefault(row.file, []).append(row)
    by_name: dict[str, list[Path]] = {}
    if not all(os.path.isfile(table.parent / text) for text in by_text):  # noqa: PTH113
        for file in (file for file in captures_in(table.parent) if file.suffix != ".sigmf-meta"):
            for name in {tidy(file.name).casefold(), tidy(file.stem).casefold()}:  # as Windows and macOS compare
                by_name.setdefault(name, []).append(file)
    files, missing = dict[Path, list[Row]](), []
    for text, same in by_text.items():
        if os.path.isfile(path := table.parent / text):  # noqa: PTH113
            matches = [path]
        else:  # such as a path from another folder: then the folder that holds the file must agree, if it names one
            matches = by_name.get(tidy(path.name).casefold(), [])
            matches = [x for x in matches if "/" not in text or x.parent.name == path.parent.name]
        if len(matches) == 1:
            files.setdefault(matches[0], []).extend(same)
        else:
            missing.append(f"{text} (line {same[0].line:,}{f', {len(matches)} files of that name' * bool(matches)})")
    if missing:
        raise RecordingError(
            f"{table}: these files are not found: {listed(missing, 5)}. Give paths from the table's folder; "
            'or, to do without the table, set labels to "folders"'
        )
    return files


def _one_part(root: Path, part: str | None, recordings: list[Recording]) -> list[Recording]:
    """Return the recordings, or those of the named part. Arrays of examples often come in parts."""
    splits: dict[Recording, np.ndarray] = {}
    for x in recordings:
        name = f"{x.member or ''} {x.path.relative_to(root) if root in x.path.parents else ''}" if x.examples else ""
        stated = x.examples.splits if x.examples else None
        splits[x] = np.array([split_of(name)]) if stated is None else stated
    _check_part(root, part, {str(name) for names in splits.values() for name in np.unique(names)})
    wanted = {x: np.flatnonzero(names == part) for x, names in splits.items()} if part else {}
    picked = [x if len(rows) == len(splits[x]) else arrays.selected(x, rows) for x, rows in wanted.items() if len(rows)]
    return picked or recordings


def _check_part(root: Path, part: str | None, parts: set[str]) -> None:
    """Refuse to join the parts of a split, since a model would then be tested on what it was trained on."""
    named = sorted(parts - {""})
    if part is not None and part not in named:
        raise RecordingError(f"{root}: it has no part {part}; it has {listed(named) or 'no parts'}")
    if part is None and len(named) > 1:
        example = "its file or folder" if root.is_dir() else f"{root.name}/{'train' if 'train' in named else named[0]}"
        raise RecordingError(f"{root}: it holds the parts of a split: {listed(named)}. Give one, as {example}")


def _check_examples(classes: Classes) -> Classes:
    for recording, name in classes.items():
        if recording.examples:
            raise RecordingError(f"{recording}: it has classes of its own, and not only {name}. Give it by itself")
    return classes


def _check_links(files: Iterable[tuple[Path, str]]) -> None:
    owners: dict[object, tuple[Path, str]] = {}
    for file, name in files:
        if (first := owners.setdefault(identity(file), (file, name)))[1] != name:
            raise RecordingError(f"{first[0]} and {file} are one file, in two classes. Remove one of the links")


def _warn(root: Path, text: str, names: Collection[object]) -> None:
    if names:
        warnings.warn(f"{root}: {text}: {listed(names, 5)}", RecordingWarning, stacklevel=4)
