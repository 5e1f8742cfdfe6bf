"""Signal processing on arrays of complex samples. It needs neither torch nor files."""

from rffm.dsp.channels import Channelizer
from rffm.dsp.detection import Detector, Transmission, detect
from rffm.dsp.floor import is_like_noise

__all__ = ["Channelizer", "Detector", "Transmission", "detect", "is_like_noise"]
