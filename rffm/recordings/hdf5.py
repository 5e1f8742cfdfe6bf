"""Samples in an HDF5 dataset, for MATLAB and RadioML 2018."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rffm.errors import RecordingError
from rffm.recordings import limits
from rffm.recordings.storage import Mapped, Rows, Storage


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
    return _Chunked(path, dataset.name, component) if offset is None else Mapped(path, component, [(offset, length)])


@dataclass(frozen=True, eq=False)
class _Chunked:
    path: Path
    name: str
    component: np.dtype

    def open(self) -> Rows:
        return _Slices(open_hdf5(self.path)[self.name], self.component)  # the file closes with its last dataset


class _Slices:
    def __init__(self, dataset: Any, component: np.dtype) -> None:
        self.dataset, self.component = dataset, component
        axis = next((axis for axis, size in enumerate(dataset.shape) if size > 1), 0)
        self.before = (0,) * axis
        self.step = max(1, dataset.size // dataset.shape[axis] * dataset.dtype.itemsize // (2 * component.itemsize))

    def __getitem__(self, span: slice) -> np.ndarray:
        first, skip = divmod(span.start, self.step)  # one index along the axis holds `step` samples
        block = self.dataset[(*self.before, slice(first, -(-span.stop // self.step)))]
        return block.reshape(-1).view(self.component).reshape(-1, 2)[skip : skip + span.stop - span.start]
