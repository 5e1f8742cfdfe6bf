"""Batches by step number. Example j of step k depends only on the seed, k and j, so no reader has any state."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rffm.batch import PREFIX_LENGTH, PatchBatch
from rffm.config import Config
from rffm.data.prepare import prepare_batch
from rffm.data.split import spans_of, split
from rffm.data.windows import Generated, Recorded, Source, Span
from rffm.errors import ConfigError, RecordingError
from rffm.recordings import find_recordings
from rffm.recordings.datatype import Datatype


@dataclass(frozen=True)
class Batches:
    source: Source
    config: Config
    training: bool

    def at(self, step: int) -> PatchBatch:
        generator = np.random.default_rng([self.config.seed, self.training, step])
        draws = generator.random((self.config.data.batch_size, PREFIX_LENGTH + self.source.draws))  # row by row
        samples, lengths, metadata = self.source.windows(draws[:, PREFIX_LENGTH:])
        if self.training:  # a center frequency can give a label away, and many files have no metadata at all
            metadata[draws[:, :PREFIX_LENGTH] < self.config.data.metadata_dropout] = np.nan
        return prepare_batch(samples, self.config.model.patch_size, lengths, metadata)


def open_data(paths: Sequence[str | Path], config: Config) -> tuple[Batches, Batches | None]:
    """Training batches, and validation batches where anything can be held out. With no paths, signals are generated."""
    patch_size = config.model.patch_size
    window = config.data.patches * patch_size
    if not paths:
        validation = Batches(Generated(window), config, training=False) if config.data.validation_share else None
        return Batches(Generated(window), config, training=True), validation
    if config.data.datatype:
        try:
            Datatype.parse(config.data.datatype)
        except RecordingError as error:
            raise ConfigError(f"data.datatype: {error}") from error

    def batches(spans: list[Span], training: bool) -> Batches | None:
        usable = [span for span in spans if span.length > patch_size]
        return Batches(Recorded(usable, window), config, training) if usable else None

    recordings = [spans_of(found, config.data, patch_size) for found in find_recordings(paths, config.data.datatype)]
    kept, held_out = split([spans for spans in recordings if spans], config.data.validation_share, window, config.seed)
    if (training := batches(kept, training=True)) is None:
        raise RecordingError(
            f"no recording is longer than one patch of {patch_size} samples: there is nothing to predict"
        )
    return training, batches(held_out, training=False)
