"""Training and validation spans that share no sample."""

import itertools

import numpy as np

from rffm.data.spans import Span

FEWEST_TO_SPLIT_BY_RECORDING = 5


def split(groups: list[list[Span]], share: float, window: int, seed: int) -> tuple[list[Span], list[Span]]:
    """Hold out `share` of one source's recordings, and of each data set's examples."""
    if not share:
        return list(itertools.chain(*groups)), []
    recordings = [spans for spans in groups if spans[0].examples is None]
    if len(recordings) >= FEWEST_TO_SPLIT_BY_RECORDING:
        held = _held_out([sum(span.length for span in spans) for spans in recordings], share, seed)
        training, validation = (
            [span for i, spans in enumerate(recordings) if (i in held) == side for span in spans]
            for side in (False, True)
        )
    else:
        sides = [_by_time(spans, share, window) for spans in recordings]
        training, validation = ([span for side in sides for span in side[i]] for i in range(2))
    for span in itertools.chain(*groups):
        if span.examples is not None:
            for spans, side in zip((training, validation), _deal(len(span.examples), share, seed), strict=True):
                spans += [span._replace(examples=span.examples[side])] if len(side) else []
    return training, validation


def _held_out(sizes: list[int], share: float, seed: int) -> set[int]:
    """A random `share` of the recordings, passing over any that would take too many of the samples with it."""
    room, count = sum(sizes) * max(0.25, min(2 * share, (1 + share) / 2)), max(1, round(share * len(sizes)))
    held: set[int] = set()
    for i in np.random.default_rng(seed).permutation(len(sizes)).tolist():
        if len(held) < count and sizes[i] <= room:
            held.add(i)
            room -= sizes[i]
    return held


def _deal(count: int, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    held, order = min(max(1, round(share * count)), count - 1), np.random.default_rng(seed).permutation(count)
    return np.sort(order[held:]), np.sort(order[:held])


def _by_time(spans: list[Span], share: float, window: int) -> tuple[list[Span], list[Span]]:
    """Hold out a recording's end, behind a gap of one window."""
    first, end = min(span.start for span in spans), max(span.start + span.length for span in spans)
    cut = end - max(window, round(share * (end - first)))
    if cut - window - first < window:  # too short for a window on each side of the gap
        return spans, []
    return _within(spans, first, cut - window), _within(spans, cut, end)


def _within(spans: list[Span], start: int, end: int) -> list[Span]:
    cut = ((span, max(span.start, start), min(span.start + span.length, end)) for span in spans)
    return [span._replace(start=low, length=high - low) for span, low, high in cut if high > low]
