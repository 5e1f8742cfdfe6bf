"""Generated waveforms, and the impairments of a channel, which also serve as augmentation."""

from rffm.signals.channel import impair
from rffm.signals.generation import Signals, describe, generate
from rffm.signals.modulations import MODULATIONS, RADIOML_2016, RADIOML_2018, SYNONYMS
from rffm.signals.pulses import generate_pulses

__all__ = [
    "MODULATIONS",
    "RADIOML_2016",
    "RADIOML_2018",
    "SYNONYMS",
    "Signals",
    "describe",
    "generate",
    "generate_pulses",
    "impair",
]
