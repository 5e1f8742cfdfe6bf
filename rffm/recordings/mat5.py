"""The complex variables of a MATLAB file before version 7.3.

SciPy reads these too, but one damaged byte can crash the interpreter in it, with no word of which file it was.
"""

import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rffm.errors import RecordingError
from rffm.recordings import limits

HEADER_BYTES, COMPRESSED, COMPLEX = 128, 15, 0x800
_ORDERS = {b"\0\1IM": "<", b"\1\0MI": ">"}
_CLASSES = dict(enumerate(("f8", "f4", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"), 6))
_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
_MEND = "Save it with -v7.3"


def complex_variables(path: Path) -> Iterator[tuple[str, tuple[int, ...], np.ndarray]]:
    """Each one's name, shape, and values as (count, 2). Only one is in memory at a time."""
    with path.open("rb") as file:
        if (order := _ORDERS.get(file.read(HEADER_BYTES)[124:])) is None:
            raise RecordingError(f"it has no header of MATLAB 5 or later. {_MEND}")
        end, expanded = path.stat().st_size, 0
        while tag := file.read(8):
            kind, size = struct.unpack(f"{order}II", tag)
            if (start := file.tell()) + size > end:
                raise RecordingError("it is cut short. Copy it again")
            head = file.read(min(size, 4096))
            head = zlib.decompressobj().decompress(head, 24) if kind == COMPRESSED else tag + head
            _, full, _, _, flags = struct.unpack_from(f"{order}5I", head)
            if flags & COMPLEX and flags & 0xFF in _CLASSES:
                limits.check_expansion(expanded + max(full, size), _MEND)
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
    limits.check_expansion(expanded + 2 * len(parts[0]) * component.itemsize, _MEND)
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
