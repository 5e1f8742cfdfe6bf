"""Files to Recordings, a file for each format."""

from rffm.recordings.finding import find_recordings, open_recording
from rffm.recordings.recording import (
    Annotation,
    Capture,
    Examples,
    Origins,
    Recording,
    RecordingWarning,
    file_stems,
    short_names,
)
from rffm.recordings.writing import write_sigmf

__all__ = [
    "Annotation",
    "Capture",
    "Examples",
    "Origins",
    "Recording",
    "RecordingWarning",
    "file_stems",
    "find_recordings",
    "open_recording",
    "short_names",
    "write_sigmf",
]
