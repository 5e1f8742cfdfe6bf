"""HDF5, which also holds MATLAB 7.3 and RadioML 2018: X (N, length, 2), one-hot Y (N, 24) and nominal SNR Z (N, 1)."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rffm.errors import RecordingError
from rffm.recordings import limits, screening
from rffm.recordings.arrays import recordings_of
from rffm.recordings.datatype import Given
from rffm.recordings.labels import LABEL, rank
from rffm.recordings.recording import Recording
from rffm.recordings.storage import Array, Mapped, Storage, opened

# The order of Y's columns. The classes.txt that comes with the data has another, which is wrong.
RADIOML_2018 = (
    *("OOK", "4ASK", "8ASK", "BPSK", "QPSK", "8PSK", "16PSK", "32PSK", "16APSK", "32APSK", "64APSK", "128APSK"),
    *("16QAM", "32QAM", "64QAM", "128QAM", "256QAM", "AM-SSB-WC", "AM-SSB-SC", "AM-DSB-WC", "AM-DSB-SC"),
    *("FM", "GMSK", "OQPSK"),
)


def read_hdf5(path: Path, given: Given) -> list[Recording]:
    with limits.parsing("HDF5"), open_hdf5(path) as file:
        arrays = arrays_in(path, file)
        arrays += list(_class_names(file, arrays))
        recordings = recordings_of(path, "HDF5", arrays, given)
    shapes = {array.name: array.shape[1:] for array in arrays}
    examples, one_hot = recordings[0].examples, (len(RADIOML_2018),)
    if not (examples and recordings[0].member == "X" and shapes.get("Y") == one_hot and "Z" in shapes):
        return recordings
    if not all(name.isdigit() for name in examples.classes):  # the file names its own classes
        return recordings
    labels = np.array([int(name) for name in examples.classes])[examples.labels]
    examples = dataclasses.replace(examples, classes=RADIOML_2018, labels=labels)
    changes = {"format": "RadioML 2018", "member": None, "examples": examples, "warnings": _check_list(path)}
    return [dataclasses.replace(recordings[0], **changes)]  # type: ignore[arg-type]


def _class_names(file: Any, arrays: list[Array]) -> Iterator[Array]:
    """Yield the lists of text that are attributes of the file or of its labels, and named like `classes`."""
    owners = [file, *(file[x.name] for x in arrays if rank(x.name, LABEL) is not None and x.name in file)]
    for attributes in (owner.attrs for owner in owners):
        for name in (name for name in attributes if rank(name, LABEL) is not None):
            if (texts := np.array(np.asarray(attributes[name]).tolist())).ndim == 1 and texts.dtype.kind in "SU":
                yield Array(name, texts.shape, texts.dtype, False, texts.copy)


def _check_list(path: Path) -> tuple[str, ...]:
    listing = path.with_name("classes.txt")
    text = screening.extent_of(listing).head(4096).decode("latin1") if listing.is_file() else ""
    if tuple(word for word in re.findall(r"[\w-]+", text) if word in RADIOML_2018) in ((), RADIOML_2018):
        return ()
    return ("the classes.txt beside it is not in the order of its labels; the corrected order is used instead",)


def open_hdf5(path: Path) -> Any:
    import h5py  # type: ignore[import-untyped]

    return h5py.File(path, "r", locking=False)  # network file systems often have no locks


def arrays_in(path: Path, file: Any) -> list[Array]:
    """Return the datasets whose values are in this file. HDF5 can point to any other file, which is not followed."""
    import h5py

    names: list[str] = []
    file.visit(names.append)  # which follows no link
    arrays = []
    for name in (name for name in names if not name.startswith("#")):  # MATLAB keeps its cells under #refs#
        item = file[name]
        if isinstance(item, h5py.Dataset) and item.shape is not None and not (item.is_virtual or item.external):
            array = _array(path, name, item)
            columns = ((x, functools.partial(item.fields, x)) for x in array.dtype.names or ())  # of a table
            arrays += [Array(f"{name}/{x}", item.shape, item.dtype[x], False, load) for x, load in columns] or [array]
    return arrays


def _array(path: Path, name: str, dataset: Any) -> Array:
    import h5py

    if h5py.check_string_dtype(dataset.dtype):
        return Array(name, dataset.shape, np.dtype("U1"), False, lambda: np.array(dataset.asstr("utf-8")[()], str))
    return Array.of(name, dataset.shape, dataset.dtype, lambda: dataset, functools.partial(_storage, path, dataset))


def _storage(path: Path, dataset: Any, component: np.dtype) -> Storage:
    if not dataset.id.get_storage_size():
        raise RecordingError(f"{dataset.name} was never written. Save the file again")
    if dataset.chunks:
        limits.check_expansion(math.prod(dataset.chunks) * dataset.dtype.itemsize, "Save it in smaller chunks")
    if (offset := dataset.id.get_offset()) is None:  # the values do not lie in one piece
        return _Chunked(path, dataset.name, path.stat().st_size)
    return Mapped(path, component, [(offset, dataset.nbytes // (2 * component.itemsize))])


@dataclass(frozen=True, eq=False)
class _Chunked:
    path: Path
    name: str
    file_bytes: int

    def open(self) -> Any:
        return open_hdf5(self.path)[self.name]  # the file closes with its last dataset

    def read_into(self, out: np.ndarray, start: int) -> None:
        dataset = opened(self.open)
        axis = next((axis for axis, size in enumerate(dataset.shape) if size > 1), 0)
        step = dataset.nbytes // dataset.shape[axis] // (2 * out.itemsize)
        first, skip = divmod(start, step)  # one index along the axis holds `step` samples
        block = dataset[(*(0,) * axis, slice(first, -(-(start + len(out)) // step)))]
        if self.path.stat().st_size < self.file_bytes:  # HDF5 reads zeros past the end
            raise EOFError("it has become shorter")
        out[:] = block.reshape(-1).view(out.dtype).reshape(-1, 2)[skip : skip + len(out)]
