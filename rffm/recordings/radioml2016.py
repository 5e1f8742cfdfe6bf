"""RadioML 2016: a Python 2 pickle of {(modulation, SNR): float32 array of shape (N, 2, length)}."""

import mmap
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from rffm.errors import RecordingError
from rffm.recordings import limits
from rffm.recordings.datatype import Datatype, Given
from rffm.recordings.recording import Capture, Examples, Origins, Recording
from rffm.recordings.storage import Scratch

_LAYOUT = "RadioML 2016 is a dict from (modulation, SNR) to float arrays of shape (N, 2, length). Leave this file out"


def read_radioml2016(path: Path, given: Given) -> list[Recording]:
    fix = "Split it into several pickles"
    limits.check_expansion(path.stat().st_size, fix)
    with limits.parsing("a RadioML 2016 pickle"), path.open("rb") as file:
        buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)  # a file would allocate any size that it is asked
        groups = sorted(_groups(buffer, fix), key=lambda group: group[:2])
    names, levels, arrays = zip(*groups, strict=True)
    if len({array.shape[1:] for array in arrays}) != 1 or not sum(array.size for array in arrays):
        raise RecordingError(f"its examples are missing, or of different lengths; {_LAYOUT}")
    classes, counts = tuple(dict.fromkeys(names)), [len(array) for array in arrays]
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.repeat(np.array([numbers[name] for name in names], np.int64), counts)
    examples = Examples(arrays[0].shape[2], classes, labels, np.repeat(np.array(levels, np.float32), counts))
    # I and Q are separate rows here. Interleaved in a file, they are read like any others, and take no memory.
    parsed, length = Datatype.parse("cf32_le"), len(labels) * examples.length
    pairs = (np.ascontiguousarray(array.transpose(0, 2, 1), parsed.component) for array in arrays)
    storage, origins = Scratch.holding(pairs, parsed.component), Origins("pickle")
    return [Recording(path, "RadioML 2016", parsed, storage, (Capture(0, length),), origins, examples=examples)]


def _groups(buffer: mmap.mmap, fix: str) -> Iterator[tuple[str, float, np.ndarray]]:
    content, size = _Unpickler(buffer, encoding="latin1").load(), 0  # latin1 keeps Python 2's strings byte for byte
    if not isinstance(content, dict) or not content:
        raise RecordingError(f"it holds no dict of examples; {_LAYOUT}")
    for key in list(content):
        match key, content.pop(key):
            case (str() | bytes() as name, int() | float() as snr), _Array(values=array) if (
                array.ndim == 3 and array.shape[1] == 2 and array.dtype.kind == "f"
            ):
                size += array.nbytes  # a pickle can name one array any number of times
                limits.check_expansion(size, fix)
                yield _bytes(name).decode("latin1"), float(snr), array
            case _:
                raise RecordingError(f"an entry has another form; {_LAYOUT}")


def _bytes(data: str | bytes, encoding: str = "latin1") -> bytes:
    return data.encode("latin1") if isinstance(data, str) else data


class _Dtype:
    """Stands in for NumPy's, whose own unpickling trusts its input."""

    def __init__(self, code: str | bytes, *_: object) -> None:
        self.code = _bytes(code).decode()
        if self.code not in ("f4", "f8", "i1", "i2", "i4", "i8"):
            raise RecordingError(f"it holds an array of {self.code!r:.20}; {_LAYOUT}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = (">" if state[1] in (">", b">") else "<") + self.code

    def parse(self, data: str | bytes) -> np.ndarray:
        return np.frombuffer(_bytes(data), self.code)


class _Array:
    values: np.ndarray = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.values = dtype.parse(data).reshape(shape, order="F" if fortran else "C")


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: str) -> _Array:
    array = _Array()
    array.__setstate__((shape, dtype, order == "F", data))
    return array


_STAND_INS: dict[tuple[str, str], Any] = {
    ("numpy", "_reconstruct"): lambda *_: _Array(),
    ("numpy", "ndarray"): lambda *_: None,
    ("numpy", "dtype"): _Dtype,
    ("numpy", "scalar"): lambda dtype, data: dtype.parse(data).item(),
    ("numpy", "_frombuffer"): _from_buffer,
    ("_codecs", "encode"): _bytes,
}


class _Unpickler(pickle._Unpickler):
    """Imports nothing, and calls only our stand-ins. The C unpickler would allocate whatever a damaged index says."""

    dispatch: ClassVar = {
        **pickle._Unpickler.dispatch,
        pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]],  # which reads before it allocates
    }

    def find_class(self, module: str, name: str) -> Any:
        if (stand_in := _STAND_INS.get((module.partition(".")[0], name))) is None:
            raise RecordingError(f"it asks to run {f'{module}.{name}'!r:.80}, and rffm runs no pickled code; {_LAYOUT}")
        return lambda *arguments: stand_in(*arguments)  # a new function, since a pickle can set attributes on it
