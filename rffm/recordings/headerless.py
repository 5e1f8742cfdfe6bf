"""Bare interleaved I and Q. Only the name says what type they are."""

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
    "ci8": ".cs8 .sc8 .c8 .complex16s",
    "ci16_le": ".cs16 .sc16 .c16 .complex32s",
    "cu16_le": ".cu16 .complex32u",
    "ci32_le": ".cs32 .sc32 .c32",
    "cf32_le": ".cf32 .fc32 .cfile .complex",
    "cf64_le": ".cf64 .fc64",
    "rf32_le": ".f32",
    "rf64_le": ".f64",
    "ri16_le": ".s16",
    "ru16_le": ".u16",
    "ri8": ".s8",
    "ru8": ".u8",
}
DATATYPES = {extension: name for name, extensions in _EXTENSIONS.items() for extension in extensions.split()}
UNTYPED = (".raw", ".bin", ".iq", ".dat")


def datatype_of(path: Path) -> str | None:
    if path.suffix.lower() == ".raw" and names.GQRX.search(path.stem.lower()):
        return "cf32_le"
    return DATATYPES.get(path.suffix.lower())


def read_headerless(path: Path, given: Given) -> list[Recording]:
    data, suffix = screening.extent_of(path), path.suffix.lower()
    screening.check_bare(data.head(screening.HEAD_BYTES))
    stated = datatype_of(path)
    parsed, origin = given.choose(stated, "file name" if stated and suffix not in DATATYPES else "extension")
    if suffix == ".data" and given.datatype not in (None, parsed):  # cu8 is only rtl_433's habit
        raise RecordingError(
            "`.data` usually holds cu8, and another datatype was given for the files beside it. Say which it is: "
            "give these files by themselves, or use --force"
        )
    recording = bare(path, "headerless", data, parsed, origin)
    screening.check_floats(recording)
    return [names.named(recording)]


def bare(path: Path, kind: str, data: Extent, datatype: Datatype, origin: str) -> Recording:
    """A recording of one run of samples. The formats with a simple header start from this too."""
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
