"""MATLAB files. SciPy reads those before version 7.3 too, but one damaged byte can crash the interpreter in it."""

import functools
import itertools
import math
import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rffm.errors import RecordingError
from rffm.recordings import hdf5, limits, screening
from rffm.recordings.arrays import holds_samples, recordings_of
from rffm.recordings.datatype import Given
from rffm.recordings.recording import Recording
from rffm.recordings.storage import Array, Extent

HEADER_BYTES, COMPRESSED, COMPLEX = 128, 15, 0x800
CELL, STRUCT, CHAR, OPAQUE = 1, 2, 4, 17  # the last is that of `string` and `categorical`
_ORDERS = {b"\0\1IM": "<", b"\1\0MI": ">"}
_CLASSES = dict(enumerate(("f8", "f4", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"), 6)) | {CELL: "U1", CHAR: "U1"}
_TYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4"), 1)) | {9: "f8", 12: "i8", 13: "u8"}
_TYPES |= {17: "u2", 18: "u4"}  # UTF-16 and UTF-32
_UTF8, _STRUCT = 16, np.dtype([("struct", object)])
_FIX = "Save it with -v7.3"


def read_mat(path: Path, given: Given) -> list[Recording]:
    file = screening.extent_of(path)
    with limits.parsing("a MATLAB file"):
        # Structs are searched last: beside a file's samples, they hold settings such as a filter's taps.
        if file.head(516)[512:] != b"\x89HDF" and file.head(4) != b"\x89HDF":  # its text does not tell the version
            outer = list(_version_5(file))
            arrays = outer if holds_samples(outer) else [field for array in outer for field in _fields(array)]
            return recordings_of(path, "MATLAB", arrays, given)
        with hdf5.open_hdf5(path) as opened:
            arrays = [_version_7_3(x, opened) for x in hdf5.arrays_in(path, opened)]
            outer = [array for array in arrays if "/" not in array.name]
            return recordings_of(path, "MATLAB", outer if holds_samples(outer) else arrays, given)


def _version_7_3(array: Array, file: Any) -> Array:
    """Return the array as MATLAB sees it: HDF5 has its axes reversed, and its text as numbers."""
    dataset = file[array.name]
    kind, shape = dataset.attrs.get("MATLAB_class"), array.shape[::-1]
    if kind == b"char":
        return Array(array.name, shape[:1], np.dtype("U1"), False, lambda: _rows(dataset[()].T))
    if kind == b"cell":

        def texts() -> np.ndarray:
            return np.array([_rows(file[cell][()].T)[0] for cell in dataset[()].reshape(-1)])

        return Array(array.name, shape, np.dtype("U1"), False, texts)
    if "MATLAB_object_decode" in dataset.attrs:
        return array._replace(dtype=np.dtype(object))
    axes = [*reversed(range(len(shape))), *[len(shape)] * array.is_complex]
    return array._replace(shape=shape, load=lambda: np.asarray(array.load()).transpose(axes), column_major=True)


def _rows(codes: np.ndarray) -> np.ndarray:
    """Return each row of a matrix of character codes as a string."""
    return np.ascontiguousarray(codes, "=u4").view(f"=U{codes.shape[1]}")[:, 0]


def _version_5(file: Extent) -> Iterator[Array]:
    if (order := _ORDERS.get(file.head(HEADER_BYTES)[124:])) is None:
        raise RecordingError(f"it has no header of MATLAB 5 or later. {_FIX}")
    at = HEADER_BYTES
    while at < file.size:
        kind, size = struct.unpack(f"{order}II", Extent(file.file, at, 8).head(8))
        if at + 8 + size > file.size:
            raise RecordingError("it is cut short. Copy it again")
        stored = Extent(file.file, at + 8, size) if kind == COMPRESSED else Extent(file.file, at, 8 + size)
        head = zlib.decompressobj().decompress(stored.head(4096), 1024) if kind == COMPRESSED else stored.head(1024)
        full = struct.unpack_from(f"{order}I", head, 4)[0] if kind == COMPRESSED else None
        yield _array(memoryview(head)[8:], functools.partial(_load, stored, full), order)
        at += 8 + size


def _array(head: memoryview, body: Callable[[], memoryview], order: str) -> Array:
    (_, bits), (_, second), (_, third) = itertools.islice(_elements(head, order), 3)
    (flags,) = struct.unpack_from(f"{order}I", bits)
    name, shape = (second, ()) if flags & 0xFF == OPAQUE else (third, _shape(second, order))
    dtype = _STRUCT if flags & 0xFF == STRUCT else np.dtype(_CLASSES.get(flags & 0xFF, "O"))
    shape, is_complex = shape[:1] if flags & 0xFF == CHAR else shape, bool(flags & COMPLEX) and dtype.kind in "iuf"
    return Array(bytes(name).decode("latin1"), shape, dtype, is_complex, lambda: _values(body(), order))


def _fields(array: Array, depth: int = 0) -> Iterator[Array]:
    """Yield the arrays in a single struct, as `struct/field`, or else the array itself."""
    if array.dtype != _STRUCT or array.sizes or depth == limits.STRUCT_DEPTH:
        yield array
    else:
        for name, field in array.load().items():
            yield from _fields(field._replace(name=f"{array.name}/{name}"), depth + 1)


def _load(stored: Extent, inflated: int | None) -> memoryview:
    limits.check_expansion(max(stored.size, inflated or 0), _FIX)
    data = stored.head(stored.size)
    if inflated is not None:
        data = (stream := zlib.decompressobj()).decompress(data, 8 + inflated + 1)
        if not stream.eof:  # and so its checksum has not been compared
            raise ValueError("a variable has another size than its header says")
    return memoryview(data)[8:]


def _values(body: memoryview, order: str) -> Any:
    elements = _elements(body, order)
    (_, flags), (_, sizes), _ = itertools.islice(elements, 3)
    (bits,), shape = struct.unpack_from(f"{order}I", flags), _shape(sizes, order)
    if bits & 0xFF == STRUCT:
        (_, width), (_, text) = itertools.islice(elements, 2)
        names = np.frombuffer(text, f"S{_shape(width, order)[0]}").astype(str)
        fields = ((name, data) for name, (_, data) in zip(names, elements, strict=False) if data)
        return {name: _array(data, data.toreadonly, order) for name, data in fields}
    if bits & 0xFF == CELL:
        return np.array([_values(cell, order).item() for _, cell in itertools.islice(elements, math.prod(shape))])
    # MATLAB stores whole numbers in the narrowest type that holds them, whatever the variable's class.
    parts = [
        np.frombuffer(str(data, "utf-8").encode("utf-32-le"), "<u4")
        if kind == _UTF8
        else np.frombuffer(data, order + _TYPES[kind])
        for kind, data in itertools.islice(elements, 2 if bits & COMPLEX else 1)
    ]
    parts = [part.reshape(shape, order="F") for part in parts]
    if bits & 0xFF == CHAR:
        return _rows(parts[0])
    return np.stack(parts, axis=-1, dtype=_CLASSES[bits & 0xFF], casting="unsafe") if bits & COMPLEX else parts[0]


def _shape(sizes: memoryview, order: str) -> tuple[int, ...]:
    return tuple(np.frombuffer(sizes, f"{order}u4").tolist())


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
