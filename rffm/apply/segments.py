"""Labelled windows, joined into labelled stretches of time."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rffm.apply.scanning import Window
from rffm.recordings import Recording

MOST_KEPT = 20  # segments in a summary


class Prediction(NamedTuple):
    window: Window
    label: str | int
    confidence: float  # the softmax's largest value


class Segment(NamedTuple):
    start: int
    end: int
    label: str | int
    confidence: float  # the mean of its windows'


@dataclass
class Summary:
    """What was found in a recording, in a size that does not grow with its length."""

    recording: Recording
    first: list[Segment] = field(default_factory=list)
    count: int = 0  # of all segments
    samples: Counter[str | int] = field(default_factory=Counter)  # under each label

    def add(self, segment: Segment) -> None:
        self.count += 1
        self.samples[segment.label] += segment.end - segment.start
        if self.count <= MOST_KEPT:
            self.first.append(segment)


def segments_of(predictions: Iterable[Prediction], size: int) -> Iterator[Segment]:
    """For one recording. Windows that touch and agree become one; those that disagree halve their overlap."""
    last, stretch, count = None, None, 0
    for window, label, confidence in predictions:
        start, end = window.start, window.start + size
        if last and window.stretch == stretch and start <= last.end:
            if label == last.label:
                count += 1
                last = last._replace(end=end, confidence=last.confidence + (confidence - last.confidence) / count)
                continue
            start = (start + last.end) // 2
            last = last._replace(end=start)
        if last:
            yield last
        last, stretch, count = Segment(start, end, label, confidence), window.stretch, 1
    if last:
        yield last
