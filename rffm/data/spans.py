"""The stretches of recordings that windows are cut from, and what is known of each."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rffm.config import DataConfig, SourceConfig
from rffm.errors import ConfigError, RecordingError
from rffm.recordings import Recording, find_recordings


class Span(NamedTuple):
    """Samples that a window may lie in. They never include a retune, or the end of a data set's example."""

    recording: Recording
    start: int
    length: int
    metadata: tuple[float | None, ...]
    weight: float
    bandwidths: "Bandwidths | None" = None
    examples: np.ndarray | None = None  # in a data set, it stands for all of these examples, each of `length` samples


class Bandwidths:
    """Those that a recording's annotations give."""

    def __init__(self, recording: Recording) -> None:
        self.rows = sorted(
            (a.start, a.start + a.length, a.bandwidth) for a in recording.annotations if a.bandwidth and a.length
        )
        self.starts = [start for start, _, _ in self.rows]
        self.reach = list(accumulate((end for _, end, _ in self.rows), max))

    def of(self, start: int, end: int) -> float | None:
        """Known where annotations hold the whole window, and agree."""
        last, first = bisect_right(self.starts, start), bisect_right(self.reach, end - 1)
        found = {bandwidth for _, until, bandwidth in self.rows[first:last] if until >= end}
        return found.pop() if len(found) == 1 else None


def find_spans(paths: Sequence[str | Path], config: DataConfig) -> list[list[Span]]:
    """The spans of the configured sources and of `paths`, in groups that no split may part."""
    groups: dict[object, list[Span]] = {}
    owners: dict[object, SourceConfig] = {}
    problems = []
    for source in [*config.sources, *([None] if paths else [])]:
        try:
            if source is None:
                found = [x for x in find_recordings(paths, config.datatype) if x.group not in owners]
            else:
                found = find_recordings([source.path], source.datatype or config.datatype, force=bool(source.datatype))
        except RecordingError as error:
            problems.append(str(error))
            continue
        for recording in found:
            if source and (owner := owners.setdefault(recording.group, source)) is not source:
                raise ConfigError(f"data.sources: {recording.path} is in both {owner.path} and {source.path}")
            groups.setdefault(recording.group, []).extend(
                _spans_of(recording, source or SourceConfig(path="."), config)
            )
    if problems:
        raise RecordingError("\n".join(problems))
    return list(groups.values())


def _spans_of(recording: Recording, source: SourceConfig, config: DataConfig) -> list[Span]:
    """A source's own settings win over the file, and the general ones fill in what both leave open."""

    def first_known(*values: float | None) -> float | None:
        return next((value for value in values if value is not None), None)

    rate = first_known(source.sample_rate, recording.sample_rate, config.sample_rate)
    bandwidth = first_known(source.bandwidth, recording.bandwidth, config.bandwidth)
    annotated = Bandwidths(recording) if recording.annotations and source.bandwidth is None else None
    spans = []
    for capture in recording.captures:
        frequency = first_known(source.center_frequency, capture.center_frequency, config.center_frequency)
        spans.append(
            Span(recording, capture.start, capture.length, (rate, frequency, bandwidth), source.weight, annotated)
        )
    if examples := recording.examples:
        return [spans[0]._replace(length=examples.length, examples=np.arange(len(examples.labels)))]
    return spans
