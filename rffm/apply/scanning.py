"""A model along recordings of any length, a batch of windows at a time."""

import itertools
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from rffm.errors import ArgumentError, NonFiniteError, RecordingError, check_count, listed
from rffm.nn.model import Model
from rffm.recordings import Recording, RecordingWarning, find_recordings
from rffm.recordings.gathering import gather

Recordings = str | Path | Recording | Iterable[str | Path | Recording]
CPU_SAMPLES, GPU_SAMPLES = 1 << 16, 1 << 22  # in a batch


class Window(NamedTuple):
    recording: Recording
    start: int
    stretch: int  # where the capture or example that it lies in starts


def open_all(recordings: Recordings, datatype: str | None = None, sample_rate: float | None = None) -> list[Recording]:
    """Each one once. `datatype` and `sample_rate` are for files that give none."""
    given = [recordings] if isinstance(recordings, str) or not isinstance(recordings, Iterable) else list(recordings)
    if not given or not all(isinstance(entry, str | Path | Recording) for entry in given):
        raise ArgumentError("give one or more paths or Recordings. For samples in memory, call the model's `outputs`")
    opened = dict.fromkeys(entry for entry in given if isinstance(entry, Recording))
    found = find_recordings([entry for entry in given if not isinstance(entry, Recording)], datatype)
    return [x if x.sample_rate else x.with_metadata(sample_rate) for x in [*opened, *found]]


class Scan:
    """Windows `hop` apart, which cross no retune. One more lies against each capture's end, so no sample is unseen."""

    def __init__(self, model: Model, recordings: list[Recording], hop: int | None) -> None:
        self.model, self.size, self.hop = model, model.input_samples, model.input_samples if hop is None else hop
        check_count("hop", self.hop)
        short = [x for x in recordings if any(length < self.size for _, length in _stretches(x))]
        self.recordings = [x for x in recordings if any(length >= self.size for _, length in _stretches(x))]
        problem = f"shorter than the model's window of {self.size:,} samples"
        if not self.recordings:
            raise RecordingError(f"every capture is {problem}: {listed(short, 5)}")
        if short:
            warnings.warn(f"captures that are {problem} are left out: {listed(short, 5)}", RecordingWarning, 3)
        self.count = sum(len(starts) + 1 for _, starts in self._ranges())

    def __iter__(self) -> Iterator[tuple[list[Window], Tensor]]:
        """Batches of windows, with the model's outputs for them. A terminal shows how far it has come."""
        count = max(1, (CPU_SAMPLES if self.model.device.type == "cpu" else GPU_SAMPLES) // self.size)
        windows, console, flat = self._windows(), Console(stderr=True), Counter[Recording]()
        with Progress(console=console, transient=True, disable=not console.is_interactive) as bar:
            task = bar.add_task(f"{self.count:,} windows", total=self.count)
            while batch := list(itertools.islice(windows, count)):
                samples = self._read(batch)
                flat.update(window.recording for window in itertools.compress(batch, _is_flat(samples)))
                yield batch, self._outputs(batch, samples)
                bar.advance(task, len(batch))
        if flat:
            text = (
                f"{flat.total():,} of {self.count:,} windows hold one value throughout, so their results mean nothing"
            )
            warnings.warn(f"{text}: {listed(flat, 5)}", RecordingWarning, 2)

    def _ranges(self) -> Iterator[tuple[Recording, range]]:
        """The starts of each stretch's windows. The range's own `stop` is that of the last."""
        for recording in self.recordings:
            for first, length in _stretches(recording):
                if length >= self.size:
                    yield recording, range(first, first + length - self.size, self.hop)

    def _windows(self) -> Iterator[Window]:
        for recording, starts in self._ranges():
            for start in itertools.chain(starts, [starts.stop]):
                yield Window(recording, start, starts.start)

    def _read(self, batch: list[Window]) -> np.ndarray:
        """(B, T, 2). A memory map would keep every page that it has read."""
        numbers: dict[Recording, int] = {}
        sources = np.array([numbers.setdefault(window.recording, len(numbers)) for window in batch])
        starts = np.array([window.start for window in batch])
        return gather(list(numbers), sources, starts, self.size)

    def _outputs(self, batch: list[Window], samples: np.ndarray) -> Tensor:
        outputs = self.model.outputs(torch.from_numpy(samples).transpose(1, 2)[:, None])
        if not outputs.isfinite().all():
            recording, start, _ = batch[int(outputs.isfinite().all(1).int().argmin())]
            raise NonFiniteError("forward", f"the outputs for {recording}, from sample {start:,}")
        return outputs


def _is_flat(samples: np.ndarray) -> np.ndarray:
    """As in a dropout. A classifier gives even that one of its labels, and may be sure of it."""
    values = samples.view(np.complex64)[..., 0]
    return (values == values[:, :1]).all(1)


def _stretches(recording: Recording) -> Iterator[tuple[int, int]]:
    if examples := recording.examples:
        return zip(range(0, len(recording), examples.length), itertools.repeat(examples.length))
    return ((capture.start, capture.length) for capture in recording.captures)
