"""WAV and RF64, with I on the left and Q on the right. Other readers stop at the first `data` chunk, or trust sizes."""

import os
import re
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from rffm.errors import RecordingError
from rffm.recordings import limits, names, screening
from rffm.recordings.datatype import REAL, Datatype, Given
from rffm.recordings.recording import Capture, Origins, Recording
from rffm.recordings.storage import Mapped

PCM, FLOAT, EXTENSIBLE = 1, 3, 0xFFFE
_COMPONENTS = {(PCM, 1): "u1", (PCM, 2): "<i2", (PCM, 3): "<i4", (PCM, 4): "<i4", (FLOAT, 4): "<f4", (FLOAT, 8): "<f8"}
_PLACEHOLDERS = (0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF)  # sizes that writers leave until they close the file
_AFTER_DATA = (b"LIST", b"id3 ", b"ID3 ", b"JUNK", b"auxi", b"kiwi", b"data")
ORIGIN, AUDIO = "WAV header", "demodulated audio or real-valued, and no I/Q"


@dataclass
class _Chunks:
    bodies: dict[bytes, bytes] = field(default_factory=dict)  # the start of each that holds no samples
    data: list[tuple[int, int]] = field(default_factory=list)  # offset and size
    unfinished: bool = False  # then the last sample may be written only in part
    warnings: list[str] = field(default_factory=list)


def read_wav(path: Path, given: Given) -> list[Recording]:
    if names.is_audio(path.stem):
        raise screening.NoSamplesError(
            f"it is demodulated audio, by its name, and {REAL}. If it is I/Q, add _IQ to its name", AUDIO
        )
    with path.open("rb") as file:
        chunks = _walk(file, path.stat().st_size)
    stated, width, rate = _format(chunks.bodies.get(b"fmt ", b""))
    parsed, origin = given.choose(stated, ORIGIN + ", widened from 24 bits" * (width == 3), header=True)
    width = width if parsed == stated else parsed.component.itemsize
    if any(size % (2 * width) for _, size in chunks.data[: -1 if chunks.unfinished else None]):
        raise RecordingError("its data is no whole number of samples: it is damaged. Copy it again")
    runs = [(offset, size // (2 * width)) for offset, size in chunks.data if size >= 2 * width]
    if not runs:
        raise RecordingError("it holds no samples. Copy it again, or leave it out")

    storage = _Packed(Mapped(path, np.dtype("V3"), runs)) if width == 3 else Mapped(path, parsed.component, runs)
    frequency, bandwidth = _tuning(chunks.bodies.get(b"auxi", b""), path)
    recording = Recording(
        path,
        "WAV",
        parsed,
        storage,
        (Capture(0, sum(count for _, count in runs), frequency),),
        Origins(origin, ORIGIN if rate else None, "WAV auxi chunk" if frequency else None),
        float(rate) or None,
        bandwidth,
        warnings=tuple(chunks.warnings),
    )
    left, right = screening.probe(recording).T
    if np.array_equal(left, right) and len(np.unique(left)) > 8:
        raise screening.NoSamplesError(f"it is audio, by its two equal channels, and {REAL}", AUDIO)
    return [names.named(recording)]


def _walk(file: BinaryIO, end: int) -> _Chunks:
    if not re.fullmatch(rb"(RIFF|RF64|BW64)....WAVE", file.read(12), re.DOTALL):
        raise RecordingError(
            "it has no little-endian WAV header. If it is bare I/Q, name it for its dtype, as in .cs16"
        )
    chunks, at = _Chunks(), 12
    for _ in range(limits.CHUNKS):
        if len(head := os.pread(file.fileno(), 8, at)) < 8 or head.startswith(b"TAG"):
            return chunks
        name, size = struct.unpack("<4sI", head)
        if not re.fullmatch(rb"[ -~]{4}", name) or (name != b"data" and at + 8 + size > end):
            chunks.warnings.append(f"its last {end - at:,} bytes are no WAV chunk, and are skipped")
            return chunks
        at += 8
        if name == b"data":
            size = _data_size(file, at, size, end - at, chunks)
            chunks.data.append((at, size))
        elif name in (b"fmt ", b"ds64", b"auxi"):
            chunks.bodies.setdefault(name, os.pread(file.fileno(), min(size, 1 << 13), at))
        at += size + size % 2
    raise RecordingError(f"it has more than the limit of {limits.CHUNKS:,} chunks. Split the recording")


def _data_size(file: BinaryIO, at: int, size: int, rest: int, chunks: _Chunks) -> int:
    large = chunks.bodies.get(b"ds64", b"")
    if size == 0xFFFFFFFF and len(large) >= 16:
        (size,) = struct.unpack_from("<Q", large, 8)

    def ends_at(count: int) -> bool:
        return count == rest or os.pread(file.fileno(), 4, at + count) in _AFTER_DATA

    if size <= rest and ends_at(size):
        return size
    if size and (wraps := (rest - size) >> 32) > 0 and ends_at(size + (wraps << 32)):
        chunks.warnings.append("its size field has wrapped at 4 GiB, so its length is taken from the file's")
        return size + (wraps << 32)
    # A KiwiSDR writes chunk after chunk, and is stopped in the middle of one.
    if size == 0 or size in _PLACEHOLDERS or rest - size >= 1 << 32 or (size > rest and chunks.data):
        chunks.warnings.append("it was never closed, so its length is taken from the file's")
        chunks.unfinished = True
        return rest
    if size > rest:
        raise RecordingError(
            f"it is cut short: its header promises {size:,} bytes of samples, and {rest:,} follow. Copy it again"
        )
    return size


def _format(body: bytes) -> tuple[Datatype, int, int]:
    """Return the datatype, the bytes that a component takes in the file, and the sample rate."""
    if len(body) < 16:
        raise RecordingError("its `fmt ` chunk is missing or cut short. Copy it again")
    tag, channels, rate, _, frame, bits = struct.unpack_from("<HHIIHH", body)
    if tag == EXTENSIBLE and len(body) >= 26:
        (tag,) = struct.unpack_from("<H", body, 24)
    if channels == 1:
        raise screening.NoSamplesError(f"it has one channel, so it is real-valued, and {REAL}", AUDIO)
    if channels != 2:
        raise RecordingError(f"it has {channels} channels, and nothing says which are I and Q. Save each pair apart")
    width = (bits + 7) // 8
    if (tag, width) not in _COMPONENTS or frame != 2 * width:
        raise RecordingError(
            f"its encoding ({tag:#x}, {bits} bits, {frame} bytes a frame) is no plain PCM or float. Save it as one"
        )
    return Datatype.of(np.dtype(_COMPONENTS[tag, width])), width, rate


def _tuning(auxi: bytes, path: Path) -> tuple[float | None, float | None]:
    """Return the center frequency and the bandwidth. Writers leave 0 for what they do not know."""
    year, frequency, _, _, bandwidth = struct.unpack_from("<H30x4I", auxi.ljust(48, b"\0"))
    if year and not 1600 < year < 3000:  # SDR Console puts XML here, in UTF-16
        match = re.search(rb'RadioCenterFreq="(\d{1,12})"', auxi.replace(b"\0", b""))
        return (float(match[1]) or None) if match else None, None
    wrapped = (names.parse_name(path.stem)[1] or 0) >= 1 << 32  # the field has only 32 bits
    return None if wrapped else float(frequency) or None, float(bandwidth) or None


@dataclass(frozen=True, eq=False)
class _Packed:
    """24-bit components, for which NumPy has no dtype."""

    triples: Mapped

    def read_into(self, out: np.ndarray, start: int) -> None:
        self.triples.read_into(triples := np.empty(out.shape, "V3"), start)
        wide = out.view(np.uint8).reshape(-1, 4)
        wide[:, 0], wide[:, 1:] = 0, triples.view(np.uint8).reshape(-1, 3)  # the high bytes, for int32's full scale
