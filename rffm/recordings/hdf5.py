"""HDF5: the storage of MATLAB 7.3, and RadioML 2018 with X (N, length, 2), one-hot Y (N, 24) and SNR Z (N, 1)."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rffm.errors import RecordingError
from rffm.recordings import limits, screening
from rffm.recordings.datatype import Datatype, Given
from rffm.recordings.recording import Capture, Examples, Origins, Recording
from rffm.recordings.storage import Mapped, Storage, opened


def is_hdf5(path: Path) -> bool:
    import h5py  # type: ignore[import-untyped]

    return h5py.is_hdf5(path)


def open_hdf5(path: Path) -> Any:
    import h5py

    return h5py.File(path, "r", locking=False)  # network file systems often have no locks


def datasets_of(file: Any) -> dict[str, Any]:
    """Those at the top whose values are in this file. HDF5 can point to any other, which we do not follow."""
    import h5py

    items = {name: file[name] for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink)}
    return {
        name: item
        for name, item in items.items()
        if isinstance(item, h5py.Dataset) and item.shape and not (item.is_virtual or item.external)
    }


def storage_of(path: Path, dataset: Any, component: np.dtype, length: int) -> Storage:
    """The dataset's values, in C order, are I and Q in turn."""
    if not dataset.id.get_storage_size():
        raise RecordingError(f"{dataset.name} was never written. Save the file again")
    if dataset.chunks:
        limits.check_expansion(int(np.prod(dataset.chunks)) * dataset.dtype.itemsize, "Save it in smaller chunks")
    offset = dataset.id.get_offset()  # None unless the values lie in one piece
    return _Chunked(path, dataset.name) if offset is None else Mapped(path, component, [(offset, length)])


@dataclass(frozen=True, eq=False)
class _Chunked:
    path: Path
    name: str

    def open(self) -> Any:
        return open_hdf5(self.path)[self.name]  # the file closes with its last dataset

    def read_into(self, out: np.ndarray, start: int) -> None:
        dataset = opened(self.open)
        axis = next((axis for axis, size in enumerate(dataset.shape) if size > 1), 0)
        step = max(1, dataset.size // dataset.shape[axis] * dataset.dtype.itemsize // (2 * out.itemsize))
        first, skip = divmod(start, step)  # one index along the axis holds `step` samples
        block = dataset[(*(0,) * axis, slice(first, -(-(start + len(out)) // step)))]
        out[:] = block.reshape(-1).view(out.dtype).reshape(-1, 2)[skip : skip + len(out)]


# The order of Y's columns. The classes.txt that comes with the data has another, which is wrong.
RADIOML_2018 = (
    *("OOK", "4ASK", "8ASK", "BPSK", "QPSK", "8PSK", "16PSK", "32PSK", "16APSK", "32APSK", "64APSK", "128APSK"),
    *("16QAM", "32QAM", "64QAM", "128QAM", "256QAM", "AM-SSB-WC", "AM-SSB-SC", "AM-DSB-WC", "AM-DSB-SC"),
    *("FM", "GMSK", "OQPSK"),
)
BLOCK_EXAMPLES = 1 << 16  # Y alone has half a gigabyte


def read_radioml2018(path: Path, given: Given) -> list[Recording]:
    with limits.parsing("HDF5"), open_hdf5(path) as file:
        samples, one_hot, snr = map(datasets_of(file).get, "XYZ")
        if samples is None or one_hot is None or snr is None or not _fits(samples, one_hot, snr):
            raise RecordingError(
                "it is HDF5, but not laid out as RadioML 2018 is: X of shape (N, length, 2), Y (N, 24) and Z (N, 1). "
                "Save its samples as SigMF or .npy, or leave it out"
            )
        count, length, _ = samples.shape
        if count > limits.EXAMPLES:
            raise RecordingError(f"it has more than the limit of {limits.EXAMPLES:,} examples. Split it")
        parsed, storage = Datatype.of(samples.dtype), storage_of(path, samples, samples.dtype, count * length)
        labels = np.concatenate([_labels(one_hot, start) for start in range(0, count, BLOCK_EXAMPLES)])
        examples = Examples(length, RADIOML_2018, labels, snr[:].reshape(-1).astype(np.float32))
    captures, origins, warnings = (Capture(0, count * length),), Origins("HDF5 header"), _check_list(path)
    return [Recording(path, "RadioML 2018", parsed, storage, captures, origins, examples=examples, warnings=warnings)]


def _fits(samples: Any, one_hot: Any, snr: Any) -> bool:
    count = samples.shape[0]
    return (
        samples.shape[2:] == (2,)
        and samples.size > 0
        and samples.dtype.kind == "f"
        and one_hot.shape == (count, len(RADIOML_2018))
        and snr.shape in ((count, 1), (count,))
    )


def _labels(one_hot: Any, start: int) -> np.ndarray:
    marked = one_hot[start : start + BLOCK_EXAMPLES] != 0
    if (wrong := marked.sum(1) != 1).any():
        raise RecordingError(f"row {start + wrong.argmax():,} of Y is not one-hot. Copy the file again")
    return marked.argmax(1)


def _check_list(path: Path) -> tuple[str, ...]:
    listing = path.with_name("classes.txt")
    words = re.findall(r"[\w-]+", screening.extent_of(listing).head(4096).decode("latin1")) if listing.is_file() else []
    if tuple(word for word in words if word in RADIOML_2018) in ((), RADIOML_2018):
        return ()
    return ("the classes.txt beside it is not in the order of its labels; the corrected order is used instead",)
