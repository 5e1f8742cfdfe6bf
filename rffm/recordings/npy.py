"""NumPy's `.npy` and `.npz`. Only headers are parsed, so nothing is ever unpickled."""

import contextlib
import io
import math
from pathlib import Path

import numpy as np

from rffm.errors import RecordingError
from rffm.recordings import limits, screening
from rffm.recordings.archive import members_of
from rffm.recordings.arrays import recordings_of
from rffm.recordings.datatype import Given
from rffm.recordings.labels import LABEL, SNR, rank
from rffm.recordings.recording import Recording
from rffm.recordings.storage import Array, Extent, Mapped

HEADER_BYTES = 1 << 14


def read_npy(path: Path, given: Given) -> list[Recording]:
    array = _array(path.stem, screening.extent_of(path))
    if _is_labels(array):
        raise screening.NoSamplesError("it holds labels, and no samples. Give the array that they are for")
    return recordings_of(path, "NumPy", [array], given, *(given.once(_folder, path.parent) if array.is_stack else ()))


def read_npz(path: Path, given: Given) -> list[Recording]:
    members = members_of(path, zipped=True).items()
    arrays = [_array(name.removesuffix(".npy"), extent) for name, extent in members if name.endswith(".npy")]
    return recordings_of(path, "NumPy", arrays, given)


def _folder(folder: Path) -> tuple[list[Array], list[Array]]:
    """Return the labels and the stacks among a folder's `.npy` files."""
    arrays = []
    for path in folder.glob("[!.]*.npy"):
        with contextlib.suppress(RecordingError, OSError):  # which is reported when that file is opened
            arrays.append(_array(path.stem, screening.extent_of(path)))
    return [array for array in arrays if _is_labels(array)], [array for array in arrays if array.is_stack]


def _is_labels(array: Array) -> bool:
    named = rank(array.name, LABEL) is not None or rank(array.name, SNR) is not None
    return named and not array.is_complex and len(array.sizes) <= 2


def _array(name: str, extent: Extent) -> Array:
    with limits.parsing("a NumPy array"):
        major, _ = np.lib.format.read_magic(file := io.BytesIO(extent.head(HEADER_BYTES)))
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, column_major, dtype = read_header(file)
    count, data = math.prod(shape), Extent(extent.file, extent.offset + file.tell(), extent.size - file.tell())
    if min(shape, default=0) < 0 or (not dtype.hasobject and count * dtype.itemsize > data.size):
        raise RecordingError(f"it is cut short: its header promises {count:,} values. Copy it again")
    if not dtype.hasobject and count * dtype.itemsize < data.size:  # np.save was called twice on one file, say
        raise RecordingError("more bytes follow its array. Save each array in a file of its own")

    def load() -> np.ndarray:
        return np.frombuffer(data.head(data.size), dtype).reshape(shape, order="F" if column_major else "C")

    def storage(component: np.dtype) -> Mapped:
        return Mapped(data.file, component, [(data.offset, data.size // (2 * component.itemsize))])

    return Array.of(name, shape, dtype, load, storage)._replace(column_major=column_major)
