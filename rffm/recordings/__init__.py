"""Files to Recordings, a file for each format."""

from rffm.recordings.finding import find_recordings
from rffm.recordings.opening import open_recording
from rffm.recordings.recording import Annotation, Capture, Examples, Origins, Recording, RecordingWarning

__all__ = [
    "Annotation",
    "Capture",
    "Examples",
    "Origins",
    "Recording",
    "RecordingWarning",
    "find_recordings",
    "open_recording",
]
