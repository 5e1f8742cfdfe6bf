"""How much a file may ask of us. Samples that are read in place have no limit."""

import contextlib
import errno
from collections.abc import Iterator

from rffm.errors import RecordingError

OPEN_FILES = 128  # each map holds a file descriptor, and macOS allows 256
METADATA_BYTES = 64 << 20
TABLE_BYTES = 256 << 20
EXPANDED_BYTES = 4 << 30  # of one file; RadioML 2016.10b has 3.3 GiB
ARCHIVE_MEMBERS = 100_000
CHANNELS = 1024
STRUCT_DEPTH = 8  # of MATLAB structs in structs
CHUNKS = 1_000_000  # of a WAV, or segments of a GNU Radio file; about six hours from a KiwiSDR
EXAMPLES = 20_000_000  # RadioML 2018 has 2.6 million


def check_metadata(size: int) -> None:
    if size > METADATA_BYTES:
        raise RecordingError(f"its metadata is over the limit of {METADATA_BYTES >> 20} MiB. Split the recording")


def check_expansion(size: int, fix: str) -> None:
    if size > EXPANDED_BYTES:
        raise RecordingError(f"it expands to more than the limit of {EXPANDED_BYTES >> 30} GiB. {fix}")


@contextlib.contextmanager
def parsing(kind: str) -> Iterator[None]:
    """Turn a parser's errors, which on damaged input are of nearly every class, into a RecordingError."""
    try:
        yield
    except RecordingError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            raise RecordingError(
                f"there is too little memory to read it as {kind}. Raise the limit, or split it"
            ) from error
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise RecordingError(f"it cannot be read as {kind} ({cause}). If it is cut short, copy it again") from error
