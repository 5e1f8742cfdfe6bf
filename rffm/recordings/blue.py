"""X-Midas BLUE: a header of 512 bytes, the samples, and keywords in an extended header.

The sigmf library's reader takes the header's byte order from the data's, and reads keywords in the machine's.
"""

import math
import struct
from pathlib import Path

import numpy as np

from rffm.errors import RecordingError
from rffm.recordings import limits, screening
from rffm.recordings.datatype import REAL, Datatype, Given
from rffm.recordings.headerless import bare
from rffm.recordings.recording import Recording
from rffm.recordings.storage import Extent

BLOCK_BYTES = 512
_ORDERS = {b"EEEI": "<", b"IEEE": ">"}
_NUMBERS = {b"B": "i1", b"I": "i2", b"L": "i4", b"X": "i8", b"F": "f4", b"D": "f8"}
_TIME_UNITS = (0, 1)  # not stated, and seconds
ORIGIN = "BLUE header"


def read_blue(path: Path, given: Given) -> list[Recording]:
    file = screening.extent_of(path)
    header = file.head(BLOCK_BYTES)
    if len(header) < BLOCK_BYTES or header[:4] != b"BLUE" or not {header[4:8], header[8:12]} <= _ORDERS.keys():
        raise RecordingError("its BLUE header is missing, damaged or cut short. Copy it again")
    order = _ORDERS[header[4:8]]
    detached, block, extended, start, size, kind, mode, number = struct.unpack_from(f"{order}i8xiiddicc", header, 12)
    step, units, frame, frame_step = struct.unpack_from(f"{order}dii8xd", header, 264)
    if mode == b"S":
        raise RecordingError(f"it is real-valued, and {REAL}")
    if mode != b"C" or number not in _NUMBERS:
        raise RecordingError(f"its format is {mode + number!r}. Convert it to CB, CI, CL, CX, CF or CD")
    series = kind // 1000 == 1 or (kind // 1000 == 2 and math.isclose(frame * step, frame_step))
    if not series or units not in _TIME_UNITS:
        raise RecordingError(
            f"it is no unbroken series in time (type {kind}, xunits {units}). Convert it to type 1000, or leave it out"
        )

    source = path.with_suffix(".det") if detached else path
    if not source.exists():
        raise RecordingError(f"its data file, {source.name}, is missing. Put it beside the header")
    if not (start >= (0 if detached else BLOCK_BYTES) and start.is_integer() and size >= 0 and size.is_integer()):
        raise RecordingError(f"its data_start and data_size, {start} and {size}, are impossible. Copy it again")
    if start + size > screening.extent_of(source).size:
        raise RecordingError(f"it is cut short: its header promises {size:,.0f} bytes of samples. Copy it again")
    stated = Datatype.of(np.dtype(_ORDERS[header[8:12]] + _NUMBERS[number]))
    recording = bare(source, "BLUE", Extent(source, int(start), int(size)), *given.choose(stated, ORIGIN, header=True))

    limits.check_metadata(extended)
    if extended > 0 and not 0 < block * BLOCK_BYTES <= file.size - extended:
        raise RecordingError("it is cut short: its extended header is missing. Copy it again")
    keywords = Extent(path, block * BLOCK_BYTES, extended).head(extended) if extended > 0 else b""
    with limits.parsing("BLUE keywords"):
        frequency = _frequency(keywords, order)
    rate = 1 / step if 1e-15 < step < math.inf else None
    return [recording.with_metadata(rate, frequency, origin=ORIGIN)]


def _frequency(keywords: bytes, order: str) -> float | None:
    at = 0
    while at + 8 <= len(keywords):
        # A record is these 8 bytes, the value, the name and padding; `rest` counts all but the value.
        size, rest, name_size, kind = struct.unpack_from(f"{order}ihbc", keywords, at)
        if not 8 <= rest <= size:
            raise ValueError(f"a keyword of {size} bytes")
        end = at + 8 + size - rest
        if keywords[end : end + name_size] == b"RF_FREQ":
            value = keywords[at + 8 : end]
            hertz = float(value.rstrip(b"\0") if kind == b"A" else np.frombuffer(value, order + _NUMBERS[kind]).item())
            return hertz if math.isfinite(hertz) else None
        at += size
    return None
