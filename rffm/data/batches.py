"""Batches by step number. Example j of step k depends only on the seed, k and j, so no reader has any state."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rffm import signals
from rffm.batch import PREFIX_LENGTH, PatchBatch
from rffm.config import Config
from rffm.data.prepare import scaled_batch
from rffm.data.spans import Span, find_spans
from rffm.data.split import split
from rffm.data.windows import DRAWS, Generated, Recorded, Windows, seeds_of
from rffm.errors import RecordingError

CPU = torch.device("cpu")
STEPS_AHEAD = 2


@dataclass(frozen=True)
class Batches:
    source: Recorded | Generated
    config: Config
    training: bool

    def at(self, step: int, device: torch.device = CPU, examples: slice = slice(None)) -> PatchBatch:
        """The batch of a step. A rank takes only its own `examples` of it, and reads no others."""
        return self._finish(*self._fetch(step, device, examples), device)

    def over(
        self, steps: Iterable[int], device: torch.device = CPU, examples: slice = slice(None)
    ) -> Generator[PatchBatch, None, None]:
        """The same for many steps, while a thread reads ahead."""
        pending: deque[Future[tuple[Windows, Tensor]]] = deque()
        with ThreadPoolExecutor(1) as reader:
            for step in steps:
                pending.append(reader.submit(self._fetch, step, device, examples))
                if len(pending) > STEPS_AHEAD:
                    yield self._finish(*pending.popleft().result(), device)
            while pending:
                yield self._finish(*pending.popleft().result(), device)

    def _fetch(self, step: int, device: torch.device, examples: slice) -> tuple[Windows, Tensor]:
        generator = np.random.default_rng([self.config.seed, self.training, step])
        draws = generator.random((self.config.data.batch_size, PREFIX_LENGTH + 1 + DRAWS))[examples]  # row by row
        with torch.cuda.device(device if device.type == "cuda" else -1):  # or pinning would start up the first GPU
            windows = self.source.fetch(draws[:, -DRAWS:], pinned=device.type == "cuda")
        if self.training:  # a center frequency can give a label away, and many files have no metadata at all
            windows.metadata[draws[:, :PREFIX_LENGTH] < self.config.data.metadata_dropout] = np.nan
        return windows, seeds_of(draws[:, PREFIX_LENGTH])

    def _finish(self, windows: Windows, seeds: Tensor, device: torch.device) -> PatchBatch:
        elements, augment = self.source.elements(windows, device), self.training and self.config.data.augment
        if augment:
            samples, lengths = torch.view_as_complex(elements.unflatten(1, (-1, 2))), torch.from_numpy(windows.lengths)
            elements = torch.view_as_real(
                signals.impair(samples, seeds.to(device), augment, lengths.to(device))
            ).flatten(1)
        from_integers = self.source.integers and not augment
        return scaled_batch(elements, self.config.model.patch_size, windows.lengths, windows.metadata, from_integers)


def open_data(paths: Sequence[str | Path], config: Config) -> tuple[Batches, Batches | None]:
    """Training batches from `paths` and `data.sources`, and validation batches where anything can be held out.

    With neither, signals are generated.
    """
    data, patch_size = config.data, config.model.patch_size
    window = data.patches * patch_size
    if not (paths or data.sources):
        source = Generated(window, data)
        return Batches(source, config, training=True), Batches(source, config, False) if data.validation_share else None

    def usable(spans: list[Span]) -> list[Span]:
        return [span for span in spans if span.length > patch_size]  # or it holds no target

    groups = list(filter(None, map(usable, find_spans(paths, data))))
    kept, held_out = map(usable, split(groups, data.validation_share, window, config.seed))
    if not kept:
        raise RecordingError(
            f"no recording is longer than one patch of {patch_size} samples: there is nothing to predict"
        )
    validation = Batches(Recorded(held_out, window, patch_size), config, training=False) if held_out else None
    return Batches(Recorded(kept, window, patch_size), config, training=True), validation
