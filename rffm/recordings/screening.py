"""Any bytes would pass for samples, so we look for the usual signs that they are something else."""

import re
import stat
from pathlib import Path

import numpy as np

from rffm.errors import RecordingError
from rffm.recordings.datatype import GIVEN
from rffm.recordings.recording import Recording
from rffm.recordings.storage import Extent

HEAD_BYTES = 512
PROBE_SAMPLES = 512
ABSURD = 1e12  # far beyond any converter, even unscaled

_DOWNLOADS = {
    rb"<(!doctype html|html|head|\?xml|!--)|40\d: [a-z ]+$": "it is a web page. Download the raw file instead",
    rb"version https://git-lfs": "it is a Git LFS pointer. Run `git lfs pull` to fetch the samples",
    rb"/annex/objects/": "it is a git-annex pointer. Run `git annex get` to fetch the samples",
}
WAV, BLUE, NUMPY = rb"(RIFF|RIFX|RF64|BW64)....WAVE", rb"BLUE(EEEI|IEEE)", rb"\x93NUMPY"
GNU_RADIO = rb"[\x07\x09]\x07\x02\0.(strt|bytes|rx_rate|rx_time|version|cplx|type|size)"
CONTAINERS = {WAV: "a WAV file", BLUE: "a BLUE file", NUMPY: "a NumPy array", GNU_RADIO: "a GNU Radio metadata file"}
# Headers that rffm does not read. Taken for samples, they would shift or swap I and Q.
_HEADERS = {
    rb"\x1f\x8b\x08[\0\x08]|PK\x03\x04|BZh\d1AY&SY|\xfd7zXZ\0|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!": "a compressed file",
    rb".{257}ustar": "a tar archive",
    rb"ZIQ[_2]": "SatDump's ZIQ",
    rb"\xd4\xc3\xb2\xa1|\x4d\x3c\xb2\xa1|\xa1\xb2\xc3\xd4|\n\r\r\n....M<": "a packet capture",
    rb"fLaC[\0\x80]|OggS\0|riff\x2e\x91|FORM....AIF|caff\0\x01|\.snd\0": "a sound file other than WAV",
    rb"\{TYPE: ?SM": "a Rohde & Schwarz waveform",
    rb"RSASIQHT|<DataFile": "a Tektronix recording",
    rb"TDSm.\0\0\0": "a TDMS file",
    rb"\x89PNG|%PDF-|\xff\xd8\xff[\xe0\xe1]..(JFIF|Exif)": "a picture or a document",
    # Samples can look like text, but do not spell long words, nor a name and its value.
    rb"(?=[\t\r\n -~]{16})[\t\r\n -~]*?(?i:sample|samp_r|frequen|center|format|version|header|device"
    rb"|[a-z]{2}[\"']? ?[:=] ?\d[\d.e]{2}[\d.e]*[\s,;}])": "a text header",
}


class NoSamplesError(RecordingError):
    """A file that belongs beside captures, and is none. A search skips it, with a warning if there is a `reason`."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


def extent_of(path: Path) -> Extent:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
        raise RecordingError(f"{path.name} is a folder, a pipe or a device. Name a file")
    return Extent(path, 0, status.st_size)


def check_download(head: bytes) -> None:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for pattern, problem in _DOWNLOADS.items():
        if re.match(pattern, text):
            raise RecordingError(problem)


def check_bare(data: Extent) -> None:
    """Refuse bytes that should be nothing but samples, and are not."""
    check_download(head := data.head(HEAD_BYTES))
    if re.fullmatch(rb"(\xef\xbb\xbf)?[\t\r\n -~]{64,}", head) and b"\n" in head and len(set(head)) >= 8:
        raise RecordingError("it is text. Save the samples in binary, such as complex64 in a .cf32, or leave it out")
    kinds = (kind for pattern, kind in (_HEADERS | CONTAINERS).items() if re.match(pattern, head, re.DOTALL))
    if kind := next(kinds, "VITA 49 packets" if _is_vita49(data, head) else None):
        raise RecordingError(
            f"it starts as {kind}, and not with bare samples. Unpack or convert it. A header before plain samples "
            "can also be skipped, with core:header_bytes in a .sigmf-meta"
        )


def _is_vita49(data: Extent, head: bytes) -> bool:
    """Whether it is VITA 49, which has no signature: each packet starts with its size, and data packets count up."""
    at, counts = 0, []
    for _ in range(12):
        if len(word := Extent(data.file, data.offset + at, max(0, data.size - at)).head(4) if at else head[:4]) < 4:
            break
        kind, words = word[0] >> 4, int.from_bytes(word[2:], "big")
        if kind > 5 or words < 4:
            return False
        counts += [word[1] & 15] if kind < 2 else []
        at += 4 * words
    return len(counts) >= (2 if at == data.size else 6) and bool((np.diff(counts) % 16 == 1).all())


def probe(recording: Recording) -> np.ndarray:
    """Return stored samples from the start, the middle and the end."""
    return np.concatenate([*recording.stretches(3 * PROBE_SAMPLES, 3)], dtype=recording.datatype.component)


def check_floats(recording: Recording) -> None:
    """Refuse a float dtype that the bytes belie. Integers have no such signs: every pattern of bits is one."""
    name, component = recording.datatype
    if component.kind != "f":
        return
    stored = probe(recording)
    fix = "Give the right datatype (--datatype, with --force if other files need another)"
    with np.errstate(all="ignore"):
        sizes = np.abs(stored)
        # Other types read as floats scatter over all exponents, and small integers become NaN or subnormal.
        huge, modest = (sizes > ABSURD) & np.isfinite(sizes), (sizes > 0) & (sizes < 10)
        subnormal = (sizes > 0) & (sizes < np.finfo(component).tiny)
        if min(huge.mean(), modest.mean()) > 0.02 or min(np.isnan(sizes).mean(), subnormal.mean()) > 0.05:
            raise RecordingError(f"its bytes do not fit the datatype {name}: read so, its values are absurd. {fix}")
        if component.itemsize == 8 and recording.origins.datatype != GIVEN and _is_single(stored):
            raise RecordingError(f"it claims to be {name}, but its bytes look like {name.replace('64', '32')}. {fix}")


def _is_single(stored: np.ndarray) -> bool:
    """Whether float64 is really float32: then its halves are I and Q, which have about equal power."""
    halves = stored.view(f"{stored.dtype.str[0]}f4").reshape(-1, 2).astype(np.float64)
    first, second = np.square(halves).sum(0)
    return bool(0.1 < first / second < 10) and all(len(np.unique(np.abs(half))) > 3 for half in halves.T)
