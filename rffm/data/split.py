"""Training and validation spans that share no sample."""

import numpy as np

from rffm.config import DataConfig
from rffm.data.windows import Span
from rffm.recordings import Recording

FEWEST_TO_SPLIT_BY_RECORDING = 5


def spans_of(recording: Recording, config: DataConfig, patch_size: int) -> list[Span]:
    """The captures that are long enough to hold a target. The settings fill in metadata that the file lacks."""
    sample_rate, bandwidth = recording.sample_rate or config.sample_rate, recording.bandwidth or config.bandwidth
    return [
        Span(
            recording,
            start,
            length,
            (sample_rate, config.center_frequency if frequency is None else frequency, bandwidth),
        )
        for start, length, _, frequency in recording.captures
        if length > patch_size
    ]


def split(recordings: list[list[Span]], share: float, window: int, seed: int) -> tuple[list[Span], list[Span]]:
    """Hold out `share` of the recordings. With only a few, hold out the end of each, behind a gap of one window."""
    if not share:
        return [span for spans in recordings for span in spans], []
    if len(recordings) >= FEWEST_TO_SPLIT_BY_RECORDING:
        count = min(max(1, round(share * len(recordings))), len(recordings) - 1)
        held = set(np.random.default_rng(seed).permutation(len(recordings))[:count].tolist())
        return (
            [span for i, spans in enumerate(recordings) if i not in held for span in spans],
            [span for i, spans in enumerate(recordings) if i in held for span in spans],
        )
    training, validation = [], []
    for spans in recordings:
        first, end = spans[0].start, spans[-1].start + spans[-1].length
        cut = end - max(window, round(share * (end - first)))
        if cut - window - first < window:  # too short for a window on each side of the gap
            training += spans
        else:
            training += _within(spans, first, cut - window)
            validation += _within(spans, cut, end)
    return training, validation


def _within(spans: list[Span], start: int, end: int) -> list[Span]:
    cut = ((span, max(span.start, start), min(span.start + span.length, end)) for span in spans)
    return [span._replace(start=low, length=high - low) for span, low, high in cut if high > low]
