"""Samples in an HDF5 dataset, for MATLAB and RadioML 2018."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rffm.errors import RecordingError
from rffm.recordings import limits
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
