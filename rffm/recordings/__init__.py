"""Files to Recordings, a file for each format."""

from rffm.recordings.opening import find_recordings, open_recording
from rffm.recordings.recording import Capture, Recording

__all__ = ["Capture", "Recording", "find_recordings", "open_recording"]
