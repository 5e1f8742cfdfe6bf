"""Interleaved I and Q, bare or behind a recorder's few bytes of header. The name says how they are stored."""

import re
import struct
import zlib
from pathlib import Path

from rffm.errors import RecordingError
from rffm.recordings import names, screening
from rffm.recordings.archive import members_of
from rffm.recordings.datatype import Datatype, Given
from rffm.recordings.recording import Capture, Origins, Recording
from rffm.recordings.storage import Extent, Mapped

# URH's `.complex16u` and its kin count the bits of a pair; all others count those of one component.
_EXTENSIONS = {
    "cu8": ".cu8 .uc8 .complex16u .data",
    "ci8": ".ci8 .cs8 .sc8 .c8 .complex16s",
    "ci16_le": ".ci16 .cs16 .sc16 .sc16q11 .c16 .complex32s",
    "cu16_le": ".cu16 .complex32u",
    "ci32_le": ".ci32 .cs32 .sc32 .c32",
    "cu32_le": ".cu32",
    "cf16_le": ".cf16",
    "cf32_le": ".cf32 .fc32 .32fc .cfile .complex .complex64",
    "cf64_le": ".cf64 .fc64 .complex128",
    "rf32_le": ".f32",
    "rf64_le": ".f64",
    "ri16_le": ".s16",
    "ru16_le": ".u16",
    "ri8": ".s8",
    "ru8": ".u8",
}
DATATYPES = {extension: name for name, extensions in _EXTENSIONS.items() for extension in extensions.split()}
DATATYPES |= {
    f".{name}_{order}": f"{name}_{order}"
    for name in ("ci16", "cu16", "ci32", "cu32", "cf32", "cf64")
    for order in ("le", "be")
}
UNTYPED = (".raw", ".bin", ".iq", ".dat")


def read_headerless(path: Path, given: Given) -> list[Recording]:
    data, suffix = screening.extent_of(path), path.suffix.lower()
    screening.check_bare(data)
    stated, origin = DATATYPES.get(suffix), "extension"
    if implied := names.implied_datatype(path.stem, stated):
        stated, origin = implied, "file name"
    parsed, origin = given.choose(stated, origin)
    if suffix == ".data" and given.datatype not in (None, parsed):  # cu8 is only rtl_433's habit
        raise RecordingError(
            "`.data` usually holds cu8, and another datatype was given for the files beside it. Say which it is: "
            "give these files by themselves, or use --force"
        )
    recording = bare(path, "headerless", data, parsed, origin)
    screening.check_floats(recording)
    return [names.named(_with_portapack_notes(recording) if suffix in (".c8", ".c16") else recording)]


def _with_portapack_notes(recording: Recording) -> Recording:
    """Add what a PortaPack writes into a text file of the same stem, such as `sample_rate=500000`."""
    for notes in filter(Path.is_file, map(recording.path.with_suffix, (".TXT", ".txt"))):
        values = dict(re.findall(rb"(?m)^(\w+)=(\d{1,12})\s*$", screening.extent_of(notes).head(4096)))
        rate, frequency = (float(values.get(key, 0)) or None for key in (b"sample_rate", b"center_frequency"))
        return recording.with_metadata(rate, frequency, origin=notes.name)
    return recording


def read_rtl_tcp(path: Path, given: Given) -> list[Recording]:
    """Read a saved rtl_tcp stream, which starts with 12 bytes about the tuner."""
    data = Extent(path, 12, (path.stat().st_size - 12) // 2 * 2)  # a stream is cut anywhere
    return [names.named(bare(path, "rtl_tcp", data, *given.choose("cu8", "rtl_tcp header", header=True)))]


def is_sdriq(head: bytes) -> bool:
    return len(head) >= 32 and zlib.crc32(head[:28]).to_bytes(4, "little") == head[28:32] and head[20] in (16, 24)


def read_sdriq(path: Path, given: Given) -> list[Recording]:
    """Read SDRangel's own format, in which 24-bit values lie in 32 bits."""
    file, origin = screening.extent_of(path), "SDRangel header"
    if not is_sdriq(head := file.head(32)):
        raise RecordingError("its SDRangel header is damaged, or older than version 4.2.1. Run rescuesdriq on it")
    rate, frequency, _, bits = struct.unpack_from("<IQQI", head)
    datatype = given.choose("ci16_le" if bits == 16 else "ci32_le", origin, header=True)
    recording = bare(path, "SDRangel", Extent(path, 32, file.size - 32), *datatype)
    return [recording.with_metadata(float(rate) or None, float(frequency), origin=origin)]


def bare(path: Path, kind: str, data: Extent, datatype: Datatype, origin: str) -> Recording:
    """Return a recording of one run of samples. The formats with a simple header start from this too."""
    length = datatype.count(data.size)
    storage = Mapped(data.file, datatype.component, [(data.offset, length)])
    return Recording(path, kind, datatype, storage, (Capture(0, length),), Origins(origin))


def read_coco(path: Path, given: Given) -> list[Recording]:
    """Read Universal Radio Hacker's compressed tar of one float32 file."""
    members = list(members_of(path).values())
    if len(members) != 1:
        raise RecordingError(f"it holds {len(members)} files, where URH packs one. Unpack it, and give the folder")
    recording = bare(path, "URH", members[0], *given.choose("cf32_le", "extension"))
    screening.check_floats(recording)
    return [names.named(recording)]
