"""NumPy's `.npy`, holding one complex vector. Only its header is parsed, so nothing is ever unpickled."""

import math
from pathlib import Path

import numpy as np

from rffm.errors import RecordingError
from rffm.recordings import limits, names
from rffm.recordings.datatype import Datatype, Given
from rffm.recordings.headerless import bare
from rffm.recordings.recording import Recording
from rffm.recordings.storage import Extent


def read_npy(path: Path, given: Given) -> list[Recording]:
    with limits.parsing("a NumPy array"), path.open("rb") as file:
        major, _ = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        (shape, _, dtype), offset = read_header(file), file.tell()
    if dtype.kind != "c" or dtype.itemsize > 16:
        raise RecordingError(
            f"its array is {dtype.name} of shape {shape}, and not complex64 or complex128. "
            "If it holds I and Q, save I + 1j * Q; if it is real-valued, leave it out"
        )
    if not is_vector(shape):
        raise RecordingError(
            f"its array has shape {shape}, and nothing says which axis is time. Save each vector apart"
        )
    size = math.prod(shape) * dtype.itemsize
    if offset + size > path.stat().st_size:
        raise RecordingError(f"it is cut short: its header promises {math.prod(shape):,} samples. Copy it again")
    if offset + size < path.stat().st_size:  # np.save was called twice on one file, say
        raise RecordingError("more bytes follow its array. Save each array in a file of its own")
    parsed = Datatype.of(np.empty(0, dtype).real.dtype)
    return [names.named(bare(path, "NumPy", Extent(path, offset, size), parsed, "NumPy header"))]


def is_vector(shape: tuple[int, ...]) -> bool:
    return sum(size != 1 for size in shape) == 1
