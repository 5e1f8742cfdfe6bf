"""Power, DC and clipping, from blocks spread over a recording."""

import math
from typing import NamedTuple

import numpy as np

from rffm.recordings.recording import Recording

BLOCKS, BLOCK_SAMPLES = 256, 4096
CLIPPED_SHARE, DC_SHARE = 0.001, 0.1  # above these, a recording is flagged


class Levels(NamedTuple):
    measured: int  # samples
    power: float  # the mean of I^2 + Q^2
    dc: float  # the share of that power which is in the mean
    clipped: float  # the share of samples with I or Q at the converter's limit

    @property
    def decibels(self) -> float:
        return 10 * math.log10(self.power) if self.power else -math.inf

    @property
    def flags(self) -> dict[str, str]:
        raised = {
            "silent": (not self.power, "every sample measured is zero"),
            "clipping": (self.clipped > CLIPPED_SHARE, f"{self.clipped:.1%} of the samples are at the limit"),
            "DC": (self.dc > DC_SHARE, f"{self.dc:.0%} of the power is a constant offset"),
        }
        return {name: text for name, (flagged, text) in raised.items() if flagged}


def measure(recording: Recording) -> Levels:
    if len(recording) <= BLOCKS * BLOCK_SAMPLES:
        samples = recording.read()
    else:
        starts = [block * (len(recording) - BLOCK_SAMPLES) // (BLOCKS - 1) for block in range(BLOCKS)]
        samples = np.concatenate([recording.read(start, BLOCK_SAMPLES) for start in starts])
    values = samples.view(np.float32).astype(np.float64)
    power = float(values @ values) / len(samples)
    dc = abs(complex(samples.mean(dtype=np.complex128))) ** 2 / power if power else 0.0
    return Levels(len(samples), power, dc, _clipped(values, recording.datatype.component))


def _clipped(values: np.ndarray, component: np.dtype) -> float:
    low, high = values.min(), values.max()
    at_limit = (values == low) | (values == high)
    if component.kind != "f":  # within a step of full scale, or of 16 bits for wider types
        full = np.abs(values) >= 1 - 2.0 ** (1 - min(8 * component.itemsize, 16))
        if full.any():
            return float((full[::2] | full[1::2]).mean())
    # Floats and 12-bit converters state no limit. One shows as a pile of values at both ends, far above those inside.
    inside = np.abs(values[~at_limit])
    piled = at_limit.sum() > max(16, 2 * (inside > 0.95 * high).sum())
    if piled and math.isclose(-low, high, rel_tol=0.02) and len(np.unique(inside)) > 32:
        return float((at_limit[::2] | at_limit[1::2]).mean())
    return 0.0
