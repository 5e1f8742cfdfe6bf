"""Which format reads a file. A new format is a file with a reader, and a row in the tables here."""

import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path

from rffm.errors import RecordingError
from rffm.recordings import headerless, screening, sigmf
from rffm.recordings.blue import read_blue
from rffm.recordings.datatype import Datatype
from rffm.recordings.mat import read_mat
from rffm.recordings.npy import read_npy
from rffm.recordings.radioml2016 import read_radioml2016
from rffm.recordings.radioml2018 import read_radioml2018
from rffm.recordings.recording import Recording, RecordingWarning
from rffm.recordings.urh import read_coco
from rffm.recordings.wav import read_wav

Reader = Callable[[Path, str | None], list[Recording]]  # takes the datatype that is to replace the file's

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
    (".coco",): read_coco,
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


def open_recording(
    path: str | Path,
    datatype: str | None = None,
    sample_rate: float | None = None,
    center_frequency: float | None = None,
    bandwidth: float | None = None,
    *,
    member: str | None = None,
    channel: int | None = None,
) -> Recording:
    """Open a recording without loading its samples. Arguments win over what the file says.

    Where a file holds several, `member` picks one of an archive or a MATLAB variable, and `channel` a channel.
    """
    path = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111
    held = recordings_in(path, lambda _: datatype)
    if datatype and held[0].datatype != Datatype.parse(datatype):
        raise RecordingError(f"{path}: its array is {held[0].datatype.name}, not {datatype}. Give no datatype")
    picked = [
        recording
        for recording in held
        if member in (None, recording.member, Path(recording.member or "").name)
        and channel in (None, recording.channel or 0)
    ]
    if len(picked) != 1:
        parts = "; ".join(recording.part or "channel 0" for recording in held[:8]) + "; ..." * (len(held) > 8)
        problem = f"it holds {len(held):,} recordings" if picked else "it holds no such recording"
        raise RecordingError(
            f"{path}: {problem} (it has: {parts}). Pick one with member= or channel=, or use find_recordings for all"
        )
    warn_of(picked)
    return picked[0].with_metadata(sample_rate, center_frequency, bandwidth)


def recordings_in(path: Path, datatype_for: Callable[[Reader], str | None]) -> list[Recording]:
    try:
        reader = _reader(path)
        return reader(path, datatype_for(reader))
    except OSError as error:
        other = "" if error.filename in (None, path, str(path)) else f": {Path(error.filename).name}"
        raise RecordingError(f"{path}: {error.strerror}{other}") from error
    except RecordingError as error:
        raise RecordingError(f"{path}: {error}") from error


def warn_of(recordings: list[Recording]) -> None:
    for text in dict.fromkeys(f"{recording.path}: {text}" for recording in recordings for text in recording.warnings):
        warnings.warn(text, RecordingWarning, stacklevel=3)


def _reader(path: Path) -> Reader:
    head, name = screening.whole(path).head(screening.HEAD_BYTES), path.name.lower()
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
