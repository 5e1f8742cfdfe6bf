"""Which format reads a file. A new format is a file with a reader, and a row in the tables here."""

import re
from collections.abc import Callable
from pathlib import Path

from rffm.errors import RecordingError
from rffm.recordings import headerless, screening, sigmf
from rffm.recordings.blue import read_blue
from rffm.recordings.datatype import Given
from rffm.recordings.hdf5 import read_radioml2018
from rffm.recordings.mat import read_mat
from rffm.recordings.npy import read_npy
from rffm.recordings.radioml2016 import read_radioml2016
from rffm.recordings.recording import Recording
from rffm.recordings.wav import read_wav

Reader = Callable[[Path, Given], list[Recording]]

# A header wins over the name: RadioML 2016 comes as `.dat`, and BLUE as `.tmp`.
SIGNATURES: dict[bytes, Reader] = {
    rb"(RIFF|RIFX|RF64|BW64)....WAVE": read_wav,
    rb"BLUE(EEEI|IEEE)": read_blue,
    rb"\x93NUMPY": read_npy,
    rb"MATLAB \d": read_mat,
    rb"\x89HDF\r\n": read_radioml2018,
    rb"\(dp\d+\n|(\x80[\x02\x03])?\}q[\0\1][(UXC]|\x80[\x04\x05](\x95.{8})?\}\x94": read_radioml2016,
}
EXTENSIONS: dict[tuple[str, ...], Reader] = {
    sigmf.ARCHIVES: sigmf.read_archive,
    (".coco",): headerless.read_coco,
    (".wav", ".rf64"): read_wav,
    (".blue", ".cdif"): read_blue,
    (".npy",): read_npy,
    (".mat",): read_mat,
    (".h5", ".hdf5"): read_radioml2018,
    (".pkl", ".pickle"): read_radioml2016,
}
# Captures that we cannot read. Passing over them would hide data, so they are refused.
REFUSED = {
    (".npz",): "it is a zip of arrays. Unzip it, and keep the .npy files that hold samples",
    (".cs4", ".cu4", ".cs12", ".cu12"): "its samples are packed into 4 or 12 bits. Convert it to .cs8 or .cs16",
    (".sdriq",): "it is in SDRangel's own format. Convert it to SigMF or WAV",
}


def recordings_in(path: Path, given: Given) -> list[Recording]:
    try:
        return _reader(path)(path, given)
    except OSError as error:
        other = "" if error.filename in (None, path, str(path)) else f": {Path(error.filename).name}"
        raise RecordingError(f"{path}: {error.strerror}{other}") from error
    except RecordingError as error:
        raise RecordingError(f"{path}: {error}") from error


def _reader(path: Path) -> Reader:
    head, name = screening.extent_of(path).head(screening.HEAD_BYTES), path.name.lower()
    if path.suffix in (sigmf.META, sigmf.DATA) or sigmf.describes(path):
        return sigmf.read_pair
    if not head:
        raise RecordingError("it holds no samples. Copy it again, or leave it out")
    screening.check_download(head)
    for signature, reader in SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return reader
    for extensions, reader in EXTENSIONS.items():
        if name.endswith(extensions):
            return reader
    for extensions, problem in REFUSED.items():
        if name.endswith(extensions):
            raise RecordingError(problem)
    if name.endswith(".sigmf-collection"):
        raise RecordingError("it only lists recordings. Give the folder that holds them")
    if name.endswith((sigmf.META, sigmf.DATA)):
        raise RecordingError("SigMF's extensions are in lower case. Rename it")
    return headerless.read_headerless
