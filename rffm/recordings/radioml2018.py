"""RadioML 2018: HDF5 with samples X (N, length, 2), one-hot labels Y (N, 24) and nominal SNR Z (N, 1)."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from rffm.errors import RecordingError
from rffm.recordings import hdf5, limits, screening
from rffm.recordings.datatype import Datatype, Given
from rffm.recordings.recording import Capture, Examples, Origins, Recording

# The order of Y's columns. The classes.txt that comes with the data has another, which is wrong.
CLASSES = (
    *("OOK", "4ASK", "8ASK", "BPSK", "QPSK", "8PSK", "16PSK", "32PSK", "16APSK", "32APSK", "64APSK", "128APSK"),
    *("16QAM", "32QAM", "64QAM", "128QAM", "256QAM", "AM-SSB-WC", "AM-SSB-SC", "AM-DSB-WC", "AM-DSB-SC"),
    *("FM", "GMSK", "OQPSK"),
)
BLOCK_EXAMPLES = 1 << 16  # Y alone has half a gigabyte


def read_radioml2018(path: Path, given: Given) -> list[Recording]:
    with limits.parsing("HDF5"), hdf5.open_hdf5(path) as file:
        samples, one_hot, snr = map(hdf5.datasets_of(file).get, "XYZ")
        if samples is None or one_hot is None or snr is None or not _fits(samples, one_hot, snr):
            raise RecordingError(
                "it is HDF5, but not laid out as RadioML 2018 is: X of shape (N, length, 2), Y (N, 24) and Z (N, 1). "
                "Save its samples as SigMF or .npy, or leave it out"
            )
        count, length, _ = samples.shape
        if count > limits.EXAMPLES:
            raise RecordingError(f"it has more than the limit of {limits.EXAMPLES:,} examples. Split it")
        parsed, storage = Datatype.of(samples.dtype), hdf5.storage_of(path, samples, samples.dtype, count * length)
        labels = np.concatenate([_labels(one_hot, start) for start in range(0, count, BLOCK_EXAMPLES)])
        examples = Examples(length, CLASSES, labels, snr[:].reshape(-1).astype(np.float32))
    captures, origins, warnings = (Capture(0, count * length),), Origins("HDF5 header"), _check_list(path)
    return [Recording(path, "RadioML 2018", parsed, storage, captures, origins, examples=examples, warnings=warnings)]


def _fits(samples: Any, one_hot: Any, snr: Any) -> bool:
    count = samples.shape[0]
    return (
        samples.shape[2:] == (2,)
        and samples.size > 0
        and samples.dtype.kind == "f"
        and one_hot.shape == (count, len(CLASSES))
        and snr.shape in ((count, 1), (count,))
    )


def _labels(one_hot: Any, start: int) -> np.ndarray:
    marked = one_hot[start : start + BLOCK_EXAMPLES] != 0
    if (wrong := marked.sum(1) != 1).any():
        raise RecordingError(f"row {start + wrong.argmax():,} of Y is not one-hot. Copy the file again")
    return marked.argmax(1)


def _check_list(path: Path) -> tuple[str, ...]:
    listing = path.with_name("classes.txt")
    words = re.findall(r"[\w-]+", screening.whole(listing).head(4096).decode("latin1")) if listing.is_file() else []
    if tuple(word for word in words if word in CLASSES) in ((), CLASSES):
        return ()
    return ("the classes.txt beside it is not in the order of its labels; the corrected order is used instead",)
