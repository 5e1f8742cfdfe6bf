"""MATLAB files. Every complex vector in one is a recording.

SciPy reads those before version 7.3 too, but one damaged byte can crash the interpreter in it.
"""

import dataclasses
import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rffm.errors import RecordingError
from rffm.recordings import hdf5, limits, names
from rffm.recordings.datatype import Datatype, Given
from rffm.recordings.headerless import bare
from rffm.recordings.npy import is_vector
from rffm.recordings.recording import Capture, Origins, Recording
from rffm.recordings.storage import Extent, Scratch

ORIGIN = "MATLAB header"
Variables = dict[str, Recording | None]  # the complex ones; None for a matrix


def read_mat(path: Path, given: Given) -> list[Recording]:
    with limits.parsing("a MATLAB file"):  # the text at the start of the file does not tell the versions apart
        variables = _from_hdf5(path) if hdf5.is_hdf5(path) else _from_version_5(path)
    matrices = ", ".join(name for name, recording in variables.items() if recording is None)
    problem = f"nothing says which axis of {matrices} is time"
    recordings = [
        names.named(dataclasses.replace(recording, member=name, warnings=(f"{problem}: left out",) if matrices else ()))
        for name, recording in sorted(variables.items())
        if recording is not None
    ]
    if not recordings:
        raise RecordingError(
            f"{problem if matrices else 'it holds no complex vector'}. "
            "Save each capture as a variable of its own, such as x = complex(I, Q)"
        )
    return recordings


def _from_hdf5(path: Path) -> Variables:
    variables: Variables = {}
    with hdf5.open_hdf5(path) as file:
        for name, dataset in hdf5.datasets_of(file).items():
            dtype = dataset.dtype
            if dtype.names != ("real", "imag") or dataset.size < 2:
                continue
            component, variables[name] = dtype["real"], None
            if component.kind not in "iuf" or dtype != np.dtype([("real", component), ("imag", component)]):
                raise RecordingError(f"{name} has the type {dtype}. Save it as single or double")
            if is_vector(dataset.shape):
                length = int(dataset.size)
                storage, parsed = hdf5.storage_of(path, dataset, component, length), Datatype.of(component)
                variables[name] = Recording(path, "MATLAB", parsed, storage, (Capture(0, length),), Origins(ORIGIN))
    return variables


def _from_version_5(path: Path) -> Variables:
    """I and Q are stored apart there, and mostly compressed. So they are interleaved in a temporary file."""
    variables: Variables = {}
    for name, shape, pairs in complex_variables(path):
        if len(pairs) > 1:
            variables[name] = None
            if is_vector(shape):
                data = Extent(Scratch([pairs.data]), 0, pairs.nbytes)
                variables[name] = bare(path, "MATLAB", data, Datatype.of(pairs.dtype), ORIGIN)
    return variables


HEADER_BYTES, COMPRESSED, COMPLEX = 128, 15, 0x800
_ORDERS = {b"\0\1IM": "<", b"\1\0MI": ">"}
_CLASSES = dict(enumerate(("f8", "f4", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"), 6))
_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
_FIX = "Save it with -v7.3"


def complex_variables(path: Path) -> Iterator[tuple[str, tuple[int, ...], np.ndarray]]:
    """Each one's name, shape, and values as (count, 2). Only one is in memory at a time."""
    with path.open("rb") as file:
        if (order := _ORDERS.get(file.read(HEADER_BYTES)[124:])) is None:
            raise RecordingError(f"it has no header of MATLAB 5 or later. {_FIX}")
        end, expanded = path.stat().st_size, 0
        while tag := file.read(8):
            kind, size = struct.unpack(f"{order}II", tag)
            if (start := file.tell()) + size > end:
                raise RecordingError("it is cut short. Copy it again")
            head = file.read(min(size, 4096))
            head = zlib.decompressobj().decompress(head, 24) if kind == COMPRESSED else tag + head
            _, full, _, _, flags = struct.unpack_from(f"{order}5I", head)
            if flags & COMPLEX and flags & 0xFF in _CLASSES:
                limits.check_expansion(expanded + max(full, size), _FIX)
                file.seek(start)
                body = memoryview(_inflate(file.read(size), 8 + full))[8:] if kind == COMPRESSED else file.read(size)
                name, shape, pairs = _variable(memoryview(body), order, np.dtype(_CLASSES[flags & 0xFF]), expanded)
                expanded += pairs.nbytes
                yield name, shape, pairs
            file.seek(start + size)


def _inflate(data: bytes, size: int) -> bytes:
    stream = zlib.decompressobj()
    body = stream.decompress(data, size + 1)
    if not stream.eof:  # and so its checksum has not been compared
        raise ValueError("a variable has another size than its header says")
    return body


def _variable(
    body: memoryview, order: str, component: np.dtype, expanded: int
) -> tuple[str, tuple[int, ...], np.ndarray]:
    elements = _elements(body, order)
    _, sizes, name, real, imaginary = (next(elements) for _ in range(5))
    shape = tuple(np.frombuffer(sizes[1], f"{order}i4").tolist())
    # MATLAB stores whole numbers in the narrowest type that holds them, whatever the variable's class.
    parts = [np.frombuffer(data, order + _TYPES[kind]) for kind, data in (real, imaginary)]
    if {len(part) for part in parts} != {math.prod(shape)}:
        raise ValueError("a variable has another size than its header says")
    limits.check_expansion(expanded + 2 * len(parts[0]) * component.itemsize, _FIX)
    return bytes(name[1]).decode("latin1"), shape, np.stack(parts, axis=1, dtype=component, casting="unsafe")


def _elements(body: memoryview, order: str) -> Iterator[tuple[int, memoryview]]:
    at = 0
    while True:
        kind, size = struct.unpack_from(f"{order}II", body, at)
        if small := kind >> 16:  # up to four bytes share the eight of their tag
            yield kind & 0xFFFF, body[at + 4 : at + 4 + small]
            at += 8
        else:
            yield kind, body[at + 8 : at + 8 + size]
            at += 8 + size + -size % 8
