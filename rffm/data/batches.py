"""Batches by step number. Example j of step k depends only on the seed, k and j, so no reader has any state."""

import itertools
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rffm import signals
from rffm.batch import PREFIX_LENGTH, PatchBatch, scaled_batch
from rffm.config import Config, DataConfig, SourceConfig
from rffm.config.loading import anchored
from rffm.config.schema import Description
from rffm.data.contents import is_constant
from rffm.data.segments import Segments
from rffm.data.sources import DRAWS, Generated, Recorded, Windows, seeds_of, view_seeds
from rffm.data.split import split_segments
from rffm.errors import ConfigError, RecordingError, RffmError, listed
from rffm.recordings import Recording, RecordingWarning
from rffm.recordings.finding import Survey, survey
from rffm.transfers import upload
from rffm_kernels import dc_offset

CPU = torch.device("cpu")
READS_AHEAD = 2
SAMPLES_AT_ONCE, MOST_STEPS_AT_ONCE = 1 << 19, 16  # for a small batch, most of the time is the ops' fixed cost
MOST_SCANNED_SAMPLES = 1 << 28  # of float files, for NaN
NOTHING_TO_LEARN = "there is nothing to learn from"


@dataclass(frozen=True)
class Batches:
    source: Recorded | Generated
    config: Config
    training: bool

    def at(self, step: int, device: torch.device | str = CPU, examples: slice = slice(None)) -> PatchBatch:
        """Return the batch of a step. A rank takes only its own `examples` of it, and reads no others."""
        device = torch.device(device)
        return self._finish(*self._fetch([step], device, examples), device)

    def over(
        self, steps: Iterable[int], device: torch.device | str = CPU, examples: slice = slice(None)
    ) -> Generator[PatchBatch, None, None]:
        """Yield the batches of many steps, while a thread reads ahead. Small ones are made several steps at a time."""
        pending: deque[tuple[list[int], Future[tuple[Windows, Tensor]]]] = deque()
        device, samples = torch.device(device), self.config.data.batch_size * self.source.size
        together = max(1, min(MOST_STEPS_AT_ONCE, SAMPLES_AT_ONCE // samples))

        def finish() -> Iterator[PatchBatch]:
            wanted, fetched = pending.popleft()
            joined = self._finish(*fetched.result(), device)
            parts = joined.split(len(joined) // together * (PREFIX_LENGTH + joined.patches.shape[1]))
            return (parts[step % together] for step in wanted)

        with ThreadPoolExecutor(1) as reader:
            for group, wanted in itertools.groupby(steps, lambda step: step // together):
                members = range(group * together, (group + 1) * together)  # the same wherever a run resumes
                pending.append((list(wanted), reader.submit(self._fetch, members, device, examples)))
                if len(pending) > READS_AHEAD:
                    yield from finish()
            while pending:
                yield from finish()

    def origins(self, step: int) -> list[dict[str, Any]]:
        """Return for each row of a step's batch its file and first sample, or the seed that generates it."""
        return self.source.origins(self._draws(step)[:, -DRAWS:].repeat(self.config.views, 0))

    def _draws(self, step: int) -> np.ndarray:
        if step < 0:
            raise RffmError(f"a step is a number from 0 up, not {step}")
        generator = np.random.default_rng([self.config.seed, self.training, step])
        return generator.random((self.config.data.batch_size, PREFIX_LENGTH + 1 + DRAWS))  # row by row

    def _fetch(self, steps: Iterable[int], device: torch.device, examples: slice) -> tuple[Windows, Tensor]:
        draws = np.concatenate([self._draws(step)[examples] for step in steps])
        with torch.cuda.device(device if device.type == "cuda" else -1):  # or pinning would start up the first GPU
            windows = self.source.fetch(draws[:, -DRAWS:], pinned=device.type == "cuda")
        if self.training:  # a center frequency can give a label away, and many files have no metadata at all
            windows.metadata[draws[:, :PREFIX_LENGTH] < self.config.data.metadata_dropout] = np.nan
        return windows, seeds_of(draws[:, PREFIX_LENGTH])

    def _finish(self, windows: Windows, seeds: Tensor, device: torch.device) -> PatchBatch:
        pairs, data, lengths = self.source.pairs(windows, device), self.config.data, windows.lengths
        if self.config.views > 1:
            pairs, lengths = self._views(pairs.float(), lengths, seeds)
        elif self.training and data.augment:
            pairs = signals.impair(pairs.float().mT, seeds, data.augment, torch.from_numpy(lengths)).mT
        size, metadata = self.config.model.patch_size, windows.metadata.repeat(self.config.views, 0)
        return scaled_batch(pairs, size, lengths, metadata, data.remove_carrier, data.remove_dc, self.config.backend)

    def _views(self, pairs: Tensor, lengths: np.ndarray, seeds: Tensor) -> tuple[Tensor, np.ndarray]:
        """Return each window's halves as two rows, impaired in validation too, and their lengths."""
        config, counts = self.config, upload(torch.from_numpy(lengths), pairs.device)
        if config.data.remove_dc:  # or a carrier offset would turn it into a tone that both views share
            patches = pairs.reshape(len(pairs), -1, 2 * config.model.patch_size)
            pairs = pairs - dc_offset(patches, counts, config.backend)[:, None]
        time = torch.arange(pairs.shape[1] // 2, device=pairs.device)
        second = pairs.take_along_dim((time + counts[:, None] // 2)[..., None], 1)
        halves, lengths = torch.stack([pairs[:, : len(time)], second], 1).flatten(0, 1), (lengths // 2).repeat(2)
        seeds, counts = view_seeds(seeds, 2), torch.from_numpy(lengths)
        return signals.impair(halves.mT, seeds, config.data.augment, counts, causal=False).mT, lengths


def with_paths(config: Config, paths: Sequence[str | Path]) -> Config:
    """Return the settings with `paths`, if there are any, as `data.paths`."""
    return config.with_data(paths=tuple(anchored(str(path), Path.cwd()) for path in paths)) if paths else config


def open_data(paths: Sequence[str | Path], config: Config) -> tuple[Batches, Batches | None]:
    """Return training batches from `paths` (or else `data.paths`) and `data.sources`, and validation batches.

    With no data, signals are generated. The second is None where nothing can be held out.
    """
    data = with_paths(config, paths).data
    recorded = bool(data.paths or data.sources)
    use = "generated signals; data.augment impairs recordings" if recorded else "recordings, and none were given"
    for key in ("modulations", "channel") if recorded else Description.model_fields:
        if getattr(data, key) != getattr(DataConfig(), key):
            raise ConfigError(f"data.{key} is for {use}")
    if not recorded:
        source = Generated(config)
        return Batches(source, config, training=True), Batches(source, config, False) if data.validation_share else None

    return _split(_open_corpus(data), config)


def _split(corpus: dict[Recording, SourceConfig], config: Config) -> tuple[Batches, Batches | None]:
    patch_size, numbers = config.views * config.model.patch_size, dict[SourceConfig, int]()

    def with_targets(segments: Segments) -> Segments:
        return segments[segments.length > patch_size]

    if not (segments := with_targets(Segments.of([*corpus]))):
        problem = f"no recording is longer than one patch of {patch_size} samples"
        raise RecordingError(f"{problem}: there is nothing to predict")
    sources = segments.each(lambda recording: numbers.setdefault(corpus[recording], len(numbers)))
    kept, held_out, method = split_segments(segments, sources, config)
    config = config.with_data(split=method)
    training, validation = (Recorded(x, corpus, config) if x else None for x in map(with_targets, (kept, held_out)))
    if not training:
        problem = f"every window drawn is constant or not finite, in {listed(corpus, 5)}"
        raise RecordingError(f"{NOTHING_TO_LEARN}: {problem}")
    return Batches(training, config, training=True), Batches(validation, config, False) if validation else None


def _open_corpus(config: DataConfig) -> dict[Recording, SourceConfig]:
    """Return the recordings of each source, and then of `data.paths`, with their source. Lists all problems at once."""
    force = None if config.replace_metadata else False
    searches = [
        (source, survey(source.path, source.datatype or config.datatype, force=None if source.datatype else False))
        for source in config.sources
    ]
    if config.paths:
        taken = [x.path for _, found in searches for x in found.recordings]
        rest = survey(config.paths, config.datatype, force=False if searches else force, skip=taken)
        searches.append((SourceConfig(path="."), rest))
    sources = {x: source for source, found in searches for x in found.recordings}
    general = survey(sources, None, config.sample_rate, config.center_frequency, config.bandwidth, force=force)

    owners: dict[object, SourceConfig] = {}
    problems = [problem for _, found in searches for problem in found.problems]
    for x, source in sources.items():
        if (owner := owners.setdefault(x.group, source)) is not source:
            problems.append(f"data.sources: {x.path} is in both {owner.path} and {source.path}")
    notes = [note for _, found in searches for note in found.notes]
    recordings = Survey(general.recordings, [*problems, *_non_finite(sources)], [*notes, *general.notes]).check()
    constant = dict.fromkeys(filter(is_constant, recordings) if config.skip != "nothing" else ())
    if len(constant) == len(recordings):
        advice = "Check the receiver, its gain and the datatype"
        raise RecordingError(f"{NOTHING_TO_LEARN}: every recording is constant: {listed(constant, 5)}. {advice}")
    if constant:
        warnings.warn(f"these recordings are constant, and left out: {listed(constant, 5)}", RecordingWarning, 3)
    return {
        x.with_metadata(source.sample_rate, source.center_frequency, source.bandwidth): source
        for x, source in zip(recordings, sources.values(), strict=True)
        if x not in constant
    }


def _non_finite(recordings: Iterable[Recording]) -> Iterator[str]:
    """Yield a problem for each float file with a NaN. It reads them smallest first, for as long as that is quick."""
    budget = MOST_SCANNED_SAMPLES
    for recording in sorted((x for x in recordings if x.datatype.component.kind == "f"), key=len):
        if (budget := budget - len(recording)) < 0:
            return
        try:
            recording.check_finite()
        except RecordingError as error:
            yield str(error)
