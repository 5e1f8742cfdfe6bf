"""Where windows come from. A source turns each row of uniform draws into one window.

That takes two calls. `fetch` waits for the disk, touches no GPU, and may run ahead on another thread. `elements` then
gives float32 I and Q, (B, 2S), on the device.
"""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rffm import signals
from rffm.batch import PREFIX_LENGTH
from rffm.config import DataConfig
from rffm.data.spans import Span
from rffm.errors import ConfigError
from rffm.recordings import Recording
from rffm.recordings.limits import OPEN_FILES
from rffm.signals.modulations import DISTINCT

DRAWS = 3
MOST_MAPPED_SAMPLES = 1 << 29  # maps are quickest for a corpus that stays cached and open, and slowest for any other
HASHED_SAMPLES, HASHED_STRETCHES = 1 << 25, 1 << 13  # shared among the recordings: a cold disk seeks for each stretch


class Windows(NamedTuple):
    payload: Tensor  # samples as they are stored, or the seeds of generated ones
    lengths: np.ndarray  # (B,)
    metadata: np.ndarray  # (B, 3) in Hz, NaN where unknown


def seeds_of(draws: np.ndarray) -> Tensor:
    return torch.from_numpy((draws * 2**53).astype(np.int64))


class Recorded:
    """Picks a span, and then a start in it, so that all samples of one weight are about equally likely.

    A span that is shorter than a window is taken whole. Where all are, the windows are only as long as they need be.
    """

    def __init__(self, spans: list[Span], window: int, patch_size: int) -> None:
        self.spans = spans
        self.size = min(window, -(-max(span.length for span in spans) // patch_size) * patch_size)
        self._copies = [1 if span.examples is None else len(span.examples) for span in spans]
        chances = [
            span.weight * copies * max(span.length, self.size) for span, copies in zip(spans, self._copies, strict=True)
        ]
        self._ends = np.cumsum(chances) / sum(chances)
        self._metadata = np.array([span.metadata for span in spans], np.float64)  # None becomes NaN
        # Integers travel as they are where all files share their type: a half or a quarter of the bytes.
        components = {span.recording.datatype.component.newbyteorder("=") for span in spans}
        self.integers = all(component.kind != "f" for component in components)
        self._carrier = components.pop() if self.integers and len(components) == 1 else np.dtype(np.float32)
        recordings = {span.recording for span in spans}
        self._mapped = len(recordings) <= OPEN_FILES // 2 and sum(map(len, recordings)) <= MOST_MAPPED_SAMPLES

    def __str__(self) -> str:
        recordings = {span.recording for span in self.spans}
        samples = sum(span.length * copies for span, copies in zip(self.spans, self._copies, strict=True))
        datatypes = ", ".join(sorted({recording.datatype.name for recording in recordings}))
        return f"{samples:,} samples of {len(recordings):,} recording{'s' * (len(recordings) != 1)} ({datatypes})"

    def contents(self) -> list[tuple[str, str]]:
        """Each recording's name, and a hash of what windows get from it, which does not depend on where it lies.

        The recordings share HASHED_SAMPLES. Of one that is longer than its share, a few even stretches count.
        """
        spans: dict[Recording, list[Span]] = {}
        for span in self.spans:
            spans.setdefault(span.recording, []).append(span)
        samples, stretches = max(512, HASHED_SAMPLES // len(spans)), min(8, max(2, HASHED_STRETCHES // len(spans)))
        return [(x.name, _hash(x, its, samples, stretches)) for x, its in spans.items()]

    def origins(self, draws: np.ndarray) -> list[dict[str, Any]]:
        """Where each window is from, with its start in samples. It reads nothing."""
        places = ((self.spans[pick].recording, start, count) for pick, start, count in self._places(draws))
        return [{"file": str(x), "start": start, "samples": count} for x, start, count in places]

    def _places(self, draws: np.ndarray) -> list[tuple[int, int, int]]:
        """Each window's span, start and length."""
        picks, places = np.searchsorted(self._ends[:-1], draws[:, 0], side="right"), []
        for pick, (_, position, example) in zip(picks.tolist(), draws.tolist(), strict=True):
            _, start, length, _, _, _, examples = self.spans[pick]
            if examples is not None:
                start += length * int(examples[int(example * len(examples))])
            count = min(self.size, length)
            places.append((pick, start + int(position * (length - count + 1)), count))
        return places

    def fetch(self, draws: np.ndarray, pinned: bool = False) -> Windows:
        places = self._places(draws)
        payload = torch.empty(len(draws), self.size, 2, dtype=getattr(torch, self._carrier.name), pin_memory=pinned)
        rows, metadata, floats = payload.numpy(), self._metadata[[x[0] for x in places]], self._carrier.kind == "f"
        with np.errstate(over="ignore", invalid="ignore"):
            for i, (pick, start, count) in enumerate(places):
                recording, bandwidths = self.spans[pick].recording, self.spans[pick].bandwidths
                if self._mapped:
                    rows[i, :count] = recording.stored(start, count)
                else:
                    recording.copy_stored(rows[i, :count], start)
                if floats and (component := recording.datatype.component).kind == "u":
                    rows[i, :count] -= _midpoint(component)
                if count < self.size:
                    rows[i, count:] = 0
                if bandwidths and (bandwidth := bandwidths.of(start, start + count)):
                    metadata[i, 2] = bandwidth
        if not self.integers and not np.isfinite(rows).all():
            for pick, start, count in places:
                self.spans[pick].recording.read(start, count)  # it raises, with the file and the sample
        return Windows(payload, np.array([count for _, _, count in places]), metadata)

    def elements(self, windows: Windows, device: torch.device) -> Tensor:
        """Their scale is left as stored: preparation removes any gain."""
        elements = windows.payload.to(device, non_blocking=True).flatten(1).float()
        return elements.sub_(_midpoint(self._carrier)) if self._carrier.kind == "u" else elements


def _hash(recording: Recording, spans: list[Span], samples: int, stretches: int) -> str:
    digest = hashlib.sha256(recording.datatype.name.encode())
    for _, start, length, metadata, weight, bandwidths, examples in spans:
        digest.update(np.array([start, length, weight, *metadata], np.float64).tobytes())
        digest.update(np.array(bandwidths.rows if bandwidths else [], np.float64).tobytes())
        digest.update(b"" if examples is None else examples.tobytes())
    stretch = np.empty((-(-min(samples, len(recording)) // stretches), 2), recording.datatype.component)
    for i in range(stretches):
        recording.copy_stored(stretch, i * (len(recording) - len(stretch)) // (stretches - 1))
        digest.update(stretch.data)
    return digest.hexdigest()[:16]


def _midpoint(unsigned: np.dtype) -> float:
    return 2.0 ** (8 * unsigned.itemsize - 1)


class Generated:
    """Modulated signals without end. They have no sample rate or frequency."""

    def __init__(self, size: int, config: DataConfig) -> None:
        self.size, self.channel = size, config.channel
        self.modulations = config.modulations or DISTINCT
        if unknown := [name for name in self.modulations if name not in signals.MODULATIONS]:
            raise ConfigError(f"data.modulations: {unknown[0]!r} is none of {', '.join(signals.MODULATIONS)}")

    def __str__(self) -> str:
        return f"generated signals of {len(self.modulations)} modulation{'s' * (len(self.modulations) != 1)}"

    def contents(self) -> list[tuple[str, str]]:
        return []  # the settings say it all

    def origins(self, draws: np.ndarray) -> list[dict[str, Any]]:
        return [{"seed": seed, "samples": self.size} for seed in seeds_of(draws[:, 0]).tolist()]

    def fetch(self, draws: np.ndarray, pinned: bool = False) -> Windows:
        return Windows(
            seeds_of(draws[:, 0]), np.full(len(draws), self.size), np.full((len(draws), PREFIX_LENGTH), np.nan)
        )

    def elements(self, windows: Windows, device: torch.device) -> Tensor:
        generated = signals.generate(windows.payload.to(device), self.size, self.modulations, self.channel)
        return torch.view_as_real(generated.samples).flatten(1)
