"""Which format reads a file. A new format is a file with a reader, and a row in the tables here."""

import itertools
import json
import re
from collections.abc import Callable
from pathlib import Path

from rffm.errors import RecordingError
from rffm.recordings import headerless, screening, sigmf
from rffm.recordings.blue import read_blue
from rffm.recordings.datatype import Given
from rffm.recordings.gnuradio import detached_header, read_gnuradio
from rffm.recordings.hdf5 import read_hdf5
from rffm.recordings.mat import read_mat
from rffm.recordings.npy import read_npy, read_npz
from rffm.recordings.radioml2016 import read_radioml2016
from rffm.recordings.recording import Recording
from rffm.recordings.wav import read_wav

Reader = Callable[[Path, Given], list[Recording]]

# A header wins over the name: RadioML 2016 comes as `.dat`, and BLUE as `.tmp`.
SIGNATURES: dict[bytes, Reader] = {
    screening.WAV: read_wav,
    screening.BLUE: read_blue,
    screening.NUMPY: read_npy,
    screening.GNU_RADIO: read_gnuradio,
    rb"RTL0\0\0\0": headerless.read_rtl_tcp,
    rb"MATLAB \d": read_mat,
    rb"\x89HDF\r\n": read_hdf5,
    rb"\(dp\d+\n|(\x80[\x02\x03])?\}q[\0\1][(UXC]|\x80[\x04\x05](\x95.{8})?\}\x94": read_radioml2016,
}
EXTENSIONS: dict[tuple[str, ...], Reader] = {
    sigmf.ARCHIVES: sigmf.read_archive,
    (".coco",): headerless.read_coco,
    (".sdriq",): headerless.read_sdriq,
    (".wav", ".wave", ".bwf", ".rf64"): read_wav,
    (".blue", ".cdif"): read_blue,
    (".npy",): read_npy,
    (".npz",): read_npz,
    (".mat",): read_mat,
    (".h5", ".hdf5"): read_hdf5,
    (".pkl", ".pickle"): read_radioml2016,
}
PACKED = (".cs4", ".cu4", ".cs12", ".cu12", ".sc12")
# Files that are refused by their extension. A search does not skip the packed ones, since that would hide data.
REFUSED = {
    PACKED: "its samples are packed into 4 or 12 bits. Convert it to .cs8 or .cs16",
    (".sigmf-collection",): "it only lists recordings. Give the folder that holds them",
    (".xlsx", ".xls", ".ods"): 'it is a spreadsheet. If it has labels, save it as "CSV UTF-8"',
}
_CAPTURES = (sigmf.META, sigmf.DATA, *headerless.DATATYPES, *headerless.UNTYPED, *PACKED, *itertools.chain(*EXTENSIONS))
_DOCUMENTS = (
    r".*\.(png|jpe?g|gif|svg|pdf|mp[34]|docx?|xlsx?|ods|pyc|so|hdr|safetensors|onnx|pth?|ckpt)|.*tfevents.*|thumbs\.db"
)


def recordings_in(path: Path, given: Given) -> list[Recording]:
    try:
        return _reader(path)(path, given)
    except OSError as error:
        other = "" if error.filename in (None, path, str(path)) else f": {Path(error.filename).name}"
        raise RecordingError(f"{path}: {error.strerror}{other}") from error
    except RecordingError as error:
        error.args = (f"{path}: {error}",)
        raise


def _reader(path: Path) -> Reader:
    head, name = screening.extent_of(path).head(screening.HEAD_BYTES), path.name.lower()
    is_metadata = name.endswith(sigmf.METAS) and b'"global"' in head
    if is_metadata or name.endswith((sigmf.META, sigmf.DATA)) or sigmf.metadata_of(path):
        return sigmf.read_pair
    if not head:
        raise RecordingError("it holds no samples. Copy it again, or leave it out")
    screening.check_download(head)
    if detached_header(path):
        return read_gnuradio
    if headerless.is_sdriq(head):
        return headerless.read_sdriq
    for signature, reader in SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return reader
    for extensions, reader in EXTENSIONS.items():
        if name.endswith(extensions):
            return reader
    for extensions, problem in REFUSED.items():
        if name.endswith(extensions):
            raise RecordingError(problem)
    return headerless.read_headerless


def is_capture(path: Path) -> bool:
    """Whether a search takes the file: by its extension, or by a header that only samples have."""
    name = re.sub(r"\.(gz|xz|bz2|zst|zip)$", "", path.name.lower())  # a compressed capture is refused, and not skipped
    if name.endswith(_CAPTURES):
        return True
    if re.fullmatch(_DOCUMENTS, path.name.lower()):
        return False
    head = _head(path)
    return any(re.match(header, head, re.DOTALL) for header in screening.CONTAINERS) or bool(detached_header(path))


def may_be_capture(path: Path) -> bool:
    """Whether a file that a search does not take is binary and of no known kind, or is rows of fractions."""
    if re.fullmatch(_DOCUMENTS, path.name.lower()) or not (head := _head(path)):
        return False
    text = head.decode(json.detect_encoding(head), errors="replace")[:-2]  # the last character may be cut
    numbers = re.fullmatch(r"[^\n]*\n[-+\d.eEij(),; \t\r\n]{200,}", text) and "." in text and "-" in text
    return bool(numbers or re.search(r"[\0-\x08\x7f]", text) or text.count("\ufffd") > len(text) / 4)


def _head(path: Path) -> bytes:
    try:
        return screening.extent_of(path).head(screening.HEAD_BYTES)
    except (OSError, RecordingError):
        return b""
