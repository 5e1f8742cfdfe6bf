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
_COMPRESSED = re.compile(rb"\x1f\x8b\x08[\0\x08]|PK\x03\x04|BZh\d1AY&SY|\xfd7zXZ\0|\x28\xb5\x2f\xfd")
COMPRESSED = "it is compressed. Unpack it first"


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


def check_bare(head: bytes) -> None:
    """For the first bytes of a file that should hold nothing but samples."""
    check_download(head)
    if _COMPRESSED.match(head):
        raise RecordingError(COMPRESSED)
    if re.fullmatch(rb"[\t\r\n -~]{64,}", head) and b"\n" in head and len(set(head)) >= 8:
        raise RecordingError("it is text. Save the samples in binary, such as complex64 in a .cf32, or leave it out")


def probe(recording: Recording) -> np.ndarray:
    """Stored samples from the start, the middle and the end."""
    length, count = len(recording), min(PROBE_SAMPLES, len(recording))
    starts = sorted({0, (length - count) // 2, length - count})
    parts = np.empty((len(starts), count, 2), recording.datatype.component)
    for part, start in zip(parts, starts, strict=True):
        recording.copy_stored(part, start)
    return parts.reshape(-1, 2)


def check_floats(recording: Recording) -> None:
    """Refuse a float type that the bytes belie. Integers have no such signs: every pattern of bits is one."""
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
            raise RecordingError(f"read as {name}, its values are absurd, so it is of another type. {fix}")
        if component.itemsize == 8 and recording.origins.datatype != GIVEN and _is_single(stored):
            raise RecordingError(f"it claims to be {name}, but its bytes look like {name.replace('64', '32')}. {fix}")


def _is_single(stored: np.ndarray) -> bool:
    """Read as float32, the halves of true float64 have nothing in common, whereas I and Q have about equal power."""
    halves = stored.view(f"{stored.dtype.str[0]}f4").reshape(-1, 2).astype(np.float64)
    first, second = np.square(halves).sum(0)
    return bool(0.1 < first / second < 10) and all(len(np.unique(np.abs(half))) > 3 for half in halves.T)
