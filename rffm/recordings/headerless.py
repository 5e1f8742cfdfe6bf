"""Bare interleaved I and Q. Only the extension says what type they are."""

import re
from pathlib import Path

from rffm.errors import RecordingError
from rffm.recordings.datatype import Datatype
from rffm.recordings.recording import Capture, Recording, data_size, whole_samples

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
    "ri8": ".s8",
    "ru8": ".u8",
}
DATATYPES = {extension: name for name, extensions in _EXTENSIONS.items() for extension in extensions.split()}
UNTYPED = {".raw", ".bin", ".iq", ".dat"}
# WAV, BLUE, NumPy, HDF5 and MATLAB, whatever they are called.
_HEADER = re.compile(rb"(RIFF|RF64)....WAVE|BLUE(EEEI|IEEE)|\x93NUMPY|\x89HDF\r\n|MATLAB \d", re.DOTALL)
NOT_READ = "rffm reads SigMF pairs and headerless I/Q, and this is neither; convert it, or move it"


def open_headerless(path: Path, datatype: str | None) -> Recording:
    size, name = data_size(path), datatype or DATATYPES.get(path.suffix.lower())
    with path.open("rb") as file:
        if _HEADER.match(file.read(16)):
            raise RecordingError(NOT_READ)
    if name is None:
        raise RecordingError(
            "its extension does not say how the samples are stored. Give the datatype (data.datatype in a run): "
            "cu8 for rtl_sdr, ci8 for HackRF, ci16_le for USRP, cf32_le for GNU Radio and gqrx"
        )
    parsed = Datatype.parse(name)
    return Recording(path, parsed, (Capture(0, whole_samples(size, parsed), 0, None),))
