"""Universal Radio Hacker's `.coco`: a compressed tar of one float32 file. Its other files are headerless."""

from pathlib import Path

from rffm.errors import RecordingError
from rffm.recordings import names, screening
from rffm.recordings.archive import members_of
from rffm.recordings.datatype import Given
from rffm.recordings.headerless import bare
from rffm.recordings.recording import Recording


def read_coco(path: Path, given: Given) -> list[Recording]:
    members = list(members_of(path).values())
    if len(members) != 1:
        raise RecordingError(f"it holds {len(members)} files, where URH packs one. Unpack it, and give the folder")
    recording = bare(path, "URH", members[0], *given.choose("cf32_le", "extension"))
    screening.check_floats(recording)
    return [names.named(recording)]
