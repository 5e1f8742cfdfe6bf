"""Universal Radio Hacker's `.coco`: a compressed tar of one float32 file. Its other files are headerless."""

from pathlib import Path

from rffm.errors import RecordingError
from rffm.recordings import names, screening
from rffm.recordings.archive import members_of
from rffm.recordings.datatype import Datatype
from rffm.recordings.headerless import bare
from rffm.recordings.recording import GIVEN, Recording


def read_coco(path: Path, datatype: str | None) -> list[Recording]:
    members = list(members_of(path).values())
    if len(members) != 1:
        raise RecordingError(f"it holds {len(members)} files, where URH packs one. Unpack it, and give the folder")
    parsed = Datatype.parse(datatype or "cf32_le")
    recording = bare(path, "URH", members[0], parsed, GIVEN if datatype else "extension")
    screening.check_floats(recording)
    return [names.named(recording)]
