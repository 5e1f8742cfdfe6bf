"""A model along recordings of any length, a batch of windows at a time."""

import itertools
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from rffm.errors import NonFiniteError, RecordingError, check_count, listed
from rffm.nn.model import Model
from rffm.recordings import Recording, RecordingWarning, find_recordings

Recordings = str | Path | Recording | Iterable[str | Path | Recording]
SAMPLES_AT_ONCE = {"cpu": 1 << 16, "cuda": 1 << 22}


class Window(NamedTuple):
    recording: Recording
    start: int
    stretch: int  # where the capture or example that it lies in starts


class Scan:
    """Windows `hop` apart, which cross no retune. One more lies against each capture's end, so no sample is unseen."""

    def __init__(self, model: Model, recordings: Recordings, hop: int | None, datatype: str | None) -> None:
        self.model, self.size, self.hop = model, model.input_samples, model.input_samples if hop is None else hop
        check_count("hop", self.hop)
        given = [recordings] if isinstance(recordings, str | Path | Recording) else list(recordings)
        paths = [entry for entry in given if not isinstance(entry, Recording)]
        found = [x for x in given if isinstance(x, Recording)] + (find_recordings(paths, datatype) if paths else [])
        short = dict.fromkeys(x for x in found if any(length < self.size for _, length in _stretches(x)))
        self.recordings = [x for x in found if any(length >= self.size for _, length in _stretches(x))]
        problem = f"shorter than the model's window of {self.size:,} samples"
        if not self.recordings:
            raise RecordingError(f"{listed(found, 5)}: {problem}" if found else "no recording was given")
        if short:
            warnings.warn(f"captures that are {problem} are left out: {listed(short, 5)}", RecordingWarning, 3)

    def windows(self) -> Iterator[Window]:
        for recording in self.recordings:
            for first, length in _stretches(recording):
                if (last := first + length - self.size) >= first:
                    starts = itertools.chain(range(first, last, self.hop), [last])
                    yield from (Window(recording, start, first) for start in starts)

    def __iter__(self) -> Iterator[tuple[list[Window], torch.Tensor]]:
        """Batches of windows, with the model's outputs for them."""
        windows, count = self.windows(), max(1, SAMPLES_AT_ONCE.get(self.model.device.type, 0) // self.size)
        while batch := list(itertools.islice(windows, count)):
            samples = torch.from_numpy(np.stack([recording.read(start, self.size) for recording, start, _ in batch]))
            outputs = self.model.outputs(torch.stack([samples.real, samples.imag], dim=1)[:, None])
            if not outputs.isfinite().all():
                raise NonFiniteError("forward", f"the outputs for {batch[0].recording}")
            yield batch, outputs


def _stretches(recording: Recording) -> Iterator[tuple[int, int]]:
    if examples := recording.examples:
        return zip(range(0, len(recording), examples.length), itertools.repeat(examples.length))
    return ((capture.start, capture.length) for capture in recording.captures)
