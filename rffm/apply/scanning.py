"""A model along recordings of any length, a batch of windows at a time."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rffm.data.reading import read
from rffm.data.segments import Segments, Sliding
from rffm.errors import ArgumentError, NonFiniteError, RecordingError, listed
from rffm.nn.model import Model
from rffm.nn.model.base import examples_at_once, infer
from rffm.recordings import Capture, Origins, Recording, RecordingWarning, find_recordings
from rffm.recordings.datatype import Datatype

Source = str | Path | Recording | np.ndarray | Tensor
Recordings = Source | Iterable[Source]


@dataclass(frozen=True, eq=False)
class _InMemory:
    pairs: np.ndarray

    def read_into(self, out: np.ndarray, start: int) -> None:
        out[:] = self.pairs[start : start + len(out)]


def open_all(recordings: Recordings, datatype: str | None = None, sample_rate: float | None = None) -> list[Recording]:
    """Return each recording once. A complex array is one too, and if it has rows, each is a capture."""
    given: list[Any] = (
        [recordings] if isinstance(recordings, Source) or not isinstance(recordings, Iterable) else list(recordings)
    )
    if not given or not all(isinstance(entry, Source) for entry in given):
        raise ArgumentError("give one or more paths, Recordings or arrays of complex samples")
    given = [_recording(x, i) if isinstance(x, np.ndarray | Tensor) else x for i, x in enumerate(given)]
    return find_recordings(given, datatype, sample_rate)


def _recording(array: np.ndarray | Tensor, number: int) -> Recording:
    samples = array.numpy(force=True) if isinstance(array, Tensor) else array
    if not np.iscomplexobj(samples) or samples.ndim not in (1, 2) or not samples.size:
        raise ArgumentError(f"samples must be complex, of shape (T,) or (N, T), not {samples.dtype} of {samples.shape}")
    pairs, length = np.ascontiguousarray(samples, np.complex64).view(np.float32).reshape(-1, 2), samples.shape[-1]
    captures = tuple(Capture(start, length) for start in range(0, samples.size, length))
    path, datatype = Path(f"array-{number}"), Datatype.of(pairs.dtype)
    return Recording(path, "array", datatype, _InMemory(pairs), captures, Origins("the array"))


def check_lengths(segments: Segments, fits: np.ndarray, size: int) -> None:
    """Warn of the segments that are too short for a window, or raise if all are."""
    short = [segments.recordings[source] for source in np.unique(segments.source[~fits])]
    problem = f"shorter than the model's window of {size:,} samples"
    if not fits.any():
        raise RecordingError(f"every capture is {problem}: {listed(short, 5)}")
    if short:
        warnings.warn(f"captures that are {problem} are left out: {listed(short, 5)}", RecordingWarning, 3)


def scan(model: Model, sliding: Sliding) -> Iterator[tuple[Segments, np.ndarray, np.ndarray, Tensor]]:
    """Yield batches of windows, the segment that each lies in, whether each is constant, and the model's outputs."""

    def batches() -> Iterator[tuple[tuple[Segments, np.ndarray, np.ndarray], Tensor]]:
        for windows, rows in sliding.batches(examples_at_once(model)):
            samples = read(windows, model.input_samples)
            values = samples.view(np.complex64)[..., 0]
            yield (windows, rows, (values == values[:, :1]).all(1)), torch.from_numpy(samples).transpose(1, 2)[:, None]

    for (windows, rows, constant), outputs in infer(model, batches()):
        for recording, start, _ in windows[~outputs.isfinite().all(1).numpy()]:
            raise NonFiniteError("forward", f"the outputs for {recording}, from sample {start:,}")
        yield windows, rows, constant, outputs
