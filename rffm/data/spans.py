"""The stretches of recordings that windows are cut from, and what is known of each."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rffm.config import DataConfig, SourceConfig
from rffm.errors import RecordingError
from rffm.recordings import Recording, find_recordings

MOST_SCANNED_SAMPLES, SCAN_BLOCK = 1 << 28, 1 << 18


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


def find_spans(config: DataConfig) -> list[list[list[Span]]]:
    """For each source, and then for `data.paths`: the spans, in groups that no split may part."""
    sources: list[list[list[Span]]] = []
    owners: dict[object, tuple[SourceConfig, Recording]] = {}
    problems = []
    for source in [*config.sources, *([None] if config.paths else [])]:
        try:
            taken = (recording.path for _, recording in owners.values())
            found = _open(source, config) if source else find_recordings(config.paths, config.datatype, skip=taken)
        except RecordingError as error:
            problems.append(str(error))
            continue
        groups: dict[object, list[Span]] = {}
        source = source or SourceConfig(path=".")
        for recording in found:
            if (owner := owners.setdefault(recording.group, (source, recording))[0]) is not source:
                problems.append(f"data.sources: {recording.path} is in both {owner.path} and {source.path}")
            groups.setdefault(recording.group, []).extend(_spans_of(recording, source, config))
        sources.append(list(groups.values()))
    problems += _non_finite(dict.fromkeys(span.recording for groups in sources for spans in groups for span in spans))
    if problems:
        raise RecordingError("\n".join(problems))
    return sources


def _open(source: SourceConfig, config: DataConfig) -> list[Recording]:
    """A source's datatype replaces the files' own only where its path names their extension, and so means them."""
    path = Path(source.path)
    named = path.is_file() or bool(re.fullmatch(r"\.[\w-]+", path.suffix) and not path.is_dir())
    force = named and source.datatype is not None
    found = find_recordings([path], source.datatype or config.datatype, force=force)
    if force and (other := next((x for x in found if x.datatype.name != source.datatype), None)):
        raise RecordingError(f"{other}: its header gives {other.datatype.name}; take `datatype` out of its source")
    return found


def _non_finite(recordings: Iterable[Recording]) -> Iterator[str]:
    """Read through the float files, smallest first, for as long as that is quick."""
    budget = MOST_SCANNED_SAMPLES
    for recording in sorted((x for x in recordings if x.datatype.component.kind == "f"), key=len):
        if (budget := budget - len(recording)) < 0:
            return
        try:
            for start in range(0, len(recording), SCAN_BLOCK):
                recording.read(start, min(SCAN_BLOCK, len(recording) - start))
        except RecordingError as error:
            yield str(error)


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
