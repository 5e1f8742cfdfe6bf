"""A model along recordings of any length, a batch of windows at a time."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rffm.data.reading import read
from rffm.data.segments import Segments, Sliding
from rffm.display import Display
from rffm.errors import ArgumentError, NonFiniteError, RecordingError, check_count, listed
from rffm.nn.inference import examples_at_once, infer
from rffm.nn.model import Model
from rffm.recordings import Recording, RecordingWarning, find_recordings

Recordings = str | Path | Recording | Iterable[str | Path | Recording]


class Window(NamedTuple):
    recording: Recording
    start: int
    stretch: int  # where the capture or example that it lies in starts


def open_all(recordings: Recordings, datatype: str | None = None, sample_rate: float | None = None) -> list[Recording]:
    """Return each recording once."""
    given = [recordings] if isinstance(recordings, str) or not isinstance(recordings, Iterable) else list(recordings)
    if not given or not all(isinstance(entry, str | Path | Recording) for entry in given):
        raise ArgumentError("give one or more paths or Recordings. For samples in memory, call the model's `outputs`")
    return find_recordings(given, datatype, sample_rate)


class Scan:
    """Windows `hop` apart, which cross no retune. One more lies against each capture's end, so no sample is unseen."""

    def __init__(self, model: Model, recordings: list[Recording], hop: int | None) -> None:
        self.model, self.size = model, model.input_samples
        check_count("hop", self.size if hop is None else hop)
        self.windows = Sliding(segments := Segments.of(recordings), self.size, hop, to_end=True)
        self.count, fits = len(self.windows), self.windows.counts > 0
        self.recordings, short = ([recordings[i] for i in np.unique(segments.source[rows])] for rows in (fits, ~fits))
        problem = f"shorter than the model's window of {self.size:,} samples"
        if not self.recordings:
            raise RecordingError(f"every capture is {problem}: {listed(short, 5)}")
        if short:
            warnings.warn(f"captures that are {problem} are left out: {listed(short, 5)}", RecordingWarning, 3)

    def __iter__(self) -> Iterator[tuple[list[Window], Tensor]]:
        """Yield batches of windows, with the model's outputs for them. A terminal shows how far it has come."""
        flat, done = Counter[Recording](), 0
        with Display(self.count, "window", stderr=True) as display:
            for batch, outputs in infer(self.model, self._batches(flat)):
                if not outputs.isfinite().all():
                    recording, start, _ = batch[int(outputs.isfinite().all(1).int().argmin())]
                    raise NonFiniteError("forward", f"the outputs for {recording}, from sample {start:,}")
                yield batch, outputs
                display.show(done := done + len(batch))
        if flat:
            text = (
                f"{flat.total():,} of {self.count:,} windows hold one value throughout, so their results mean nothing"
            )
            warnings.warn(f"{text}: {listed(flat, 5)}", RecordingWarning, 2)

    def _batches(self, flat: Counter[Recording]) -> Iterator[tuple[list[Window], Tensor]]:
        """Yield windows with their samples, and count in `flat` those that are constant."""
        for windows, rows in self.windows.batches(examples_at_once(self.model)):
            samples, firsts = read(windows, self.size), self.windows.segments.start[rows].tolist()
            flat.update(recording for recording, _, _ in windows[_is_flat(samples)])
            batch = [
                Window(recording, start, first) for (recording, start, _), first in zip(windows, firsts, strict=True)
            ]
            yield batch, torch.from_numpy(samples).transpose(1, 2)[:, None]


def _is_flat(samples: np.ndarray) -> np.ndarray:
    """As in a dropout. A classifier gives even that one of its labels, and may be sure of it."""
    values = samples.view(np.complex64)[..., 0]
    return (values == values[:, :1]).all(1)
