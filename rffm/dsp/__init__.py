"""Signal processing on arrays of complex samples. It needs neither torch nor files."""

from rffm.dsp.channels import Channelizer
from rffm.dsp.detection import Detector, Transmission, detect

__all__ = ["Channelizer", "Detector", "Transmission", "detect"]
