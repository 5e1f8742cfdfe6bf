"""GNU Radio's File Meta Sink: segments of samples, each behind a header, or with all the headers in a `.hdr` file."""

import itertools
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rffm.errors import RecordingError
from rffm.recordings import limits, names, screening
from rffm.recordings.datatype import REAL, Datatype, Given
from rffm.recordings.recording import Capture, Origins, Recording
from rffm.recordings.storage import Extent, Mapped

ORIGIN = "GNU Radio header"
FIXED_BYTES = 149  # a header's standard fields; a dictionary of stream tags follows
_COMPONENTS = {0: "i1", 1: "<i2", 2: "<i4", 5: "<f4", 6: "<f8"}
# A serialized dictionary has each key as a symbol with its length, then a tag for the value's type, then the value.
_FIELD = re.compile(rb"\x07\x02\0[\x04-\x07](strt|bytes|size|type|cplx|rx_rate|rx_freq)([\x00\x01\x03\x04\x0b\x0d])")
_VALUES = {b"\3": ">i", b"\4": ">d", b"\x0b": ">Q", b"\x0d": ">q"}


def detached_header(path: Path) -> Path | None:
    header = f"{path}.hdr"
    head = screening.extent_of(Path(header)).head(32) if os.path.isfile(header) else b""  # noqa: PTH113
    return Path(header) if re.match(screening.GNU_RADIO, head, re.DOTALL) else None


def read_gnuradio(path: Path, given: Given) -> list[Recording]:
    path, warnings = path.with_suffix("") if path.suffix == ".hdr" else path, list[str]()
    with limits.parsing("a GNU Radio metadata file"):
        segments = list(_segments(path, warnings))
        layouts = {(x["type"], x["cplx"], x["size"], x["rx_rate"]) for x, _, _ in segments}
    if not segments:
        raise RecordingError("it holds no samples. Copy it again, or leave it out")
    if len(layouts) > 1:
        raise RecordingError("its segments have different sample rates or dtypes. Split it into a file for each")
    ((kind, is_complex, item_bytes, rate),) = layouts
    if kind not in _COMPONENTS:
        raise RecordingError(f"its items are of GNU Radio's type {kind}, which holds no I/Q. Leave it out")
    stated = Datatype.of(np.dtype(_COMPONENTS[kind]))
    # Complex shorts are recorded as real vectors of two.
    holds_pairs = item_bytes % stated.sample_bytes == 0 if is_complex else item_bytes == stated.sample_bytes
    if not holds_pairs and not (given.datatype and given.replaces_header):
        raise RecordingError(
            f"its header calls it real-valued, and {REAL}. If it interleaves I and Q, give it alone, with its datatype"
        )
    parsed, origin = given.choose(stated if holds_pairs else None, ORIGIN, header=True)
    runs = [(offset, parsed.count(size)) for _, offset, size in segments]
    captures, start = [], 0
    tunings = ((fields.get("rx_freq"), count) for (fields, _, _), (_, count) in zip(segments, runs, strict=True))
    for frequency, group in itertools.groupby(tunings, key=lambda tuning: tuning[0]):
        captures.append(Capture(start, length := sum(count for _, count in group), frequency))
        start += length
    origins = Origins(origin, None, ORIGIN if any(x.center_frequency is not None for x in captures) else None)
    storage = Mapped(path, parsed.component, runs)
    recording = Recording(path, "GNU Radio", parsed, storage, tuple(captures), origins, warnings=tuple(warnings))
    screening.check_floats(recording)
    return [names.named(recording.with_metadata(rate if rate > 1 else None, origin=ORIGIN))]  # 1 is the sink's default


def _segments(path: Path, warnings: list[str]) -> Iterator[tuple[dict[str, Any], int, int]]:
    """Yield the header's fields, the offset and the size in bytes of each segment that holds samples."""
    headers, end = screening.extent_of(detached_header(path) or path), path.stat().st_size
    inline, at, offset = headers.file == path, 0, 0
    for _ in range(limits.CHUNKS):
        if at >= headers.size:
            if offset < end:
                warnings.append(f"its last {end - offset:,} bytes have no header, and are skipped")
            return
        length = _fields(Extent(headers.file, at, FIXED_BYTES))["strt"]
        limits.check_metadata(length)
        fields = _fields(Extent(headers.file, at, length))
        at += length
        offset, size = at if inline else offset, fields["bytes"]
        following = Extent(headers.file, at, 32).head(32)
        if not size and offset < end and not re.match(screening.GNU_RADIO, following, re.DOTALL):
            warnings.append("it was never closed, so its length is taken from the file's")
            yield fields, offset, (end - offset) // fields["size"] * fields["size"]
            return
        if offset + size > end:
            raise RecordingError(f"it is cut short: a header promises {size:,} bytes of samples. Copy it again")
        if size:
            yield fields, offset, size
        offset += size
        at = offset if inline else at
    raise RecordingError(f"it has more than the limit of {limits.CHUNKS:,} segments. Split the recording")


def _fields(header: Extent) -> dict[str, Any]:
    data, fields = header.head(header.size), dict[str, Any]()
    for match in _FIELD.finditer(data):
        form = _VALUES.get(match[2])
        value = struct.unpack_from(form, data, match.end())[0] if form else match[2] == b"\0"
        if np.isfinite(float(value)):
            fields.setdefault(match[1].decode(), value)
    if not {"strt", "bytes"} <= fields.keys() or fields["strt"] < FIXED_BYTES or fields["bytes"] < 0:
        raise ValueError(f"no header is at byte {header.offset:,}")
    return fields
