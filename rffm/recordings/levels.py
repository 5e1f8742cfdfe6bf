"""Power, DC and clipping, from blocks spread over a recording."""

import math
from typing import NamedTuple

import numpy as np

from rffm.recordings.recording import Recording

BLOCKS, BLOCK_SAMPLES = 256, 4096
SCANNED_SAMPLES = 1 << 28  # of a float file, for NaN: a few seconds
CLIPPED_FRACTION, DC_FRACTION = 0.001, 0.1  # above these, a recording is flagged


class Levels(NamedTuple):
    measured: int  # samples
    power: float  # the mean of I^2 + Q^2
    dc: float  # the fraction of that power which is in the mean
    clipped: float  # the fraction of samples with I or Q at the converter's limit

    @property
    def decibels(self) -> float:
        return 10 * math.log10(self.power) if self.power else -math.inf

    @property
    def flags(self) -> dict[str, str]:
        raised = {
            "silent": (not self.power, "every sample measured is zero"),
            "clipping": (self.clipped > CLIPPED_FRACTION, f"{self.clipped:.1%} of the samples are at the limit"),
            "DC": (self.dc > DC_FRACTION, f"{self.dc:.0%} of the power is a constant offset"),
        }
        return {name: text for name, (flagged, text) in raised.items() if flagged}


def may_hide_nan(recording: Recording) -> bool:
    """Whether it holds floats, and too many for `measure` to search them all."""
    return recording.datatype.component.kind == "f" and len(recording) > SCANNED_SAMPLES


def measure(recording: Recording) -> Levels:
    if len(recording) <= BLOCKS * BLOCK_SAMPLES:
        samples = recording.read()
    else:
        if not may_hide_nan(recording):
            recording.check_finite()
        starts = [block * (len(recording) - BLOCK_SAMPLES) // (BLOCKS - 1) for block in range(BLOCKS)]
        samples = np.concatenate([recording.read(start, BLOCK_SAMPLES) for start in starts])
    wide = samples.astype(np.complex128)
    # Not `@`, whose threads wait for each other a hundred times as long where a core is busy.
    power = float(np.einsum("i,i", wide.view(np.float64), wide.view(np.float64))) / len(samples)
    dc = abs(complex(wide.sum()) / len(samples)) ** 2 / power if power else 0.0
    return Levels(len(samples), power, dc, _clipped(samples.view(np.float32), recording.datatype.component))


def _clipped(values: np.ndarray, component: np.dtype) -> float:
    low, high = float(values.min()), float(values.max())
    full_scale = 1 - 2.0 ** (1 - min(8 * component.itemsize, 16))  # less a step, of 16 bits for wider types
    if component.kind != "f" and max(-low, high) >= full_scale:
        return _fraction(np.abs(values) >= full_scale)
    # Floats and 12-bit converters state no limit. One shows as a pile of values at both ends, far above those inside.
    at_limit = (values == low) | (values == high)
    if (pile := np.count_nonzero(at_limit)) <= 16 or not math.isclose(-low, high, rel_tol=0.02):
        return 0.0
    inside = np.abs(values[~at_limit])
    piled = pile > 2 * np.count_nonzero(inside > 0.95 * high) and len(np.unique(inside)) > 32
    return _fraction(at_limit) if piled else 0.0


def _fraction(flags: np.ndarray) -> float:
    """Return the fraction of the samples whose I or Q is flagged."""
    return np.count_nonzero(flags.view(np.uint16)) / (len(flags) // 2)
