"""Labelled captures as they were recorded, to the windows that hold their transmissions."""

import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd
from scipy import ndimage

from rffm.data.channels import CENTER, GUARD, HIGH, LOW, RATIO, Tuner, channelizer
from rffm.data.columns import CLIP, FILE, LABEL, TRANSMISSION
from rffm.data.dataset import Dataset
from rffm.data.labelled import Clips
from rffm.data.reading import chunks, read
from rffm.data.segments import Segments
from rffm.data.stored import Stored
from rffm.dsp import Transmission, detect
from rffm.errors import listed
from rffm.recordings import Capture, Recording, RecordingWarning
from rffm.recordings.recording import capture_at

SHORTEST_CAPTURE = 8192  # samples: a shorter one is too short to show its noise floor
WEAKEST = 1 / 30  # of a clip's strongest transmission: a weaker one is taken to be another transmitter's
LOWEST_RATE = 200e3  # that a model's rate is decimated to. A window then holds several pulses of a slow transmitter


class Survey:
    """The transmissions in each labelled clip."""

    def __init__(self, clips: Clips, detects: bool = True) -> None:
        self.clips, segments = clips, clips.segments
        self.found: dict[int, list[Transmission]] = {}  # by the clip's row
        self.marked = np.zeros(len(segments), bool)  # whether an annotation says where its signal is
        self.silence = np.zeros(len(segments))  # the fraction of its capture in which nothing is on
        self.banded = np.zeros(len(segments), bool)  # whether frequency edges select its channel
        captures: dict[tuple[Recording, Capture], list[int]] = {}
        long = segments.each(lambda x: not x.examples and max(each.length for each in x.captures) >= SHORTEST_CAPTURE)
        for row in np.flatnonzero(detects & (long | np.isfinite(clips.edges[:, 0]))).tolist():
            captures.setdefault(self._capture(row), []).append(row)
        for (recording, capture), rows in captures.items():
            self._search(recording, capture, rows)

    def is_bursty(self, trimmed: bool = True) -> bool:
        """Return whether the detector finds half the classes amid silence or, with `trimmed`, all with or without."""
        found, quiet = self._by_class(self._has_signal()), self._by_class(np.maximum(self.silence, self.banded))
        return bool(((found >= 2 / 3) & (quiet >= 0.1)).mean() >= 0.5 or (trimmed and (found >= 0.9).all()))

    def undetected_classes(self) -> list[str]:
        """Return the classes in most of whose clips nothing is found."""
        return self._by_class(self._has_signal() | self.marked)[lambda found: found < 0.5].index.tolist()

    def bandwidths(self) -> dict[str, float]:
        """Return each class's median bandwidth in Hz, where it is known."""
        rates = self.clips.segments.each(lambda recording: recording.sample_rate, float)
        rows = [(row, (x.high - x.low) * rates[row]) for row, found in self.found.items() for x in found]
        labels = self.clips.table[LABEL].to_numpy()[[row for row, _ in rows]]
        medians = pd.Series([width for _, width in rows], dtype=float).groupby(labels).median().dropna()
        return {str(label): float(width) for label, width in medians.items()}

    def rate(self, bursty: bool) -> float | None:
        """Return the sample rate to train at: the lowest that holds every class, halved while it has room to spare."""
        rates = sorted({rate for recording in self.clips.segments.recordings if (rate := recording.sample_rate)})
        if not rates or not bursty:
            return min(rates, default=None)
        widest = max(self.bandwidths().values(), default=0)
        rate = next((rate for rate in rates if rate >= widest), rates[-1])
        while rate / 2 >= max(2 * widest, LOWEST_RATE) and not self.undetected_classes():
            rate /= 2
        return rate

    def windows(self, tuner: Tuner, whole: Collection[str], most: int | None = None) -> tuple[Dataset | None, Dataset]:
        """Return the windows of each transmission, and a row for each clip in which there is none.

        Where nothing is found, an annotation or a clip of the classes `whole` counts as one transmission.
        """
        segments, parts, silent = self.clips.segments, [], []
        for row, label in enumerate(self.clips.table[LABEL]):
            recording, capture = self._capture(row)
            if not (found := self.found.get(row, [])) and (self.marked[row] or label in whole):
                found = [Transmission.throughout(int(segments.start[row]), int(segments.end[row]))]
            silent += [] if found else [row]
            for each in found:
                channel = tuner.channel(each, recording.sample_rate, capture.start, capture.start + capture.length)
                parts.append((row, each.start, channel, tuner.starts(each, recording.sample_rate, most)))
        empty = self.clips.dataset(segments[silent], np.array(silent, int), tuner.size)
        if not parts:
            return None, empty
        rows, firsts, channels, starts = zip(*parts, strict=True)
        numbers = np.repeat(np.arange(len(parts)), [*map(len, starts)])
        held = segments[within := np.array(rows)[numbers]]
        spans = held.each(lambda recording: tuner.span(recording.sample_rate))
        windows = replace(held, start=np.concatenate(starts), length=spans, channel=np.array(channels)[numbers])
        columns = {CLIP: np.array(firsts)[numbers], TRANSMISSION: numbers}
        return self.clips.dataset(windows, within, tuner.size, **columns), empty

    def silent_fraction(self) -> float:
        """Return the fraction of the clips' samples that lie in no transmission."""
        lengths = self.clips.segments.length
        return 1 - sum(_covered(found) for found in self.found.values()) / float(lengths.sum())

    def _has_signal(self) -> np.ndarray:
        return np.isin(np.arange(len(self.marked)), [row for row, found in self.found.items() if found])

    def _by_class(self, values: np.ndarray) -> pd.Series:
        return pd.Series(values, dtype=float).groupby(self.clips.table[LABEL]).mean()

    def _capture(self, row: int) -> tuple[Recording, Capture]:
        segments = self.clips.segments
        recording = segments.recordings[segments.source[row]]
        return recording, capture_at(recording.captures, segments.start[row])

    def _search(self, recording: Recording, capture: Capture, rows: list[int]) -> None:
        stream = chunks(recording, capture.start, capture.length) if capture.length >= SHORTEST_CAPTURE else ()
        heard = [x.moved(capture.start) for x in detect(stream, recording.sample_rate)] if stream else []
        starts, ends = np.array([(x.start, x.end) for x in heard], int).reshape(-1, 2).T
        self.silence[rows] = 1 - _covered(heard) / capture.length
        for row in rows:
            start, length = int(self.clips.segments.start[row]), int(self.clips.segments.length[row])
            band = _band(self.clips.edges[row], recording, capture)
            self.banded[row], self.marked[row] = band is not None, band is not None or length < capture.length
            during = (heard[i] for i in np.flatnonzero((starts < start + length) & (ends > start)))
            found = [*_parts(during, start, start + length, band)]
            least = WEAKEST * max((x.power for x in found), default=0)
            self.found[row] = [x for x in found if x.power >= least]
            if band and not found:
                whole = Transmission.throughout(start, start + length)
                self.found[row] = [replace(whole, low=band[0], high=band[1], room=band)]


def _band(edges: np.ndarray, recording: Recording, capture: Capture) -> tuple[float, float] | None:
    """Return an annotation's edges in cycles per sample, unless they are unknown or span the whole band."""
    if not (rate := recording.sample_rate) or not edges[1] - edges[0] < 0.85 * rate:
        return None
    for center in capture.center_frequency or 0, 0:  # some tools give offsets from the center frequency
        low, high = ((edges - center) / rate).clip(-0.5, 0.5).tolist()
        if low < high:
            return low, high
    text = f"{recording}: some annotations' frequency edges lie outside the recorded band, and are ignored"
    warnings.warn(text, RecordingWarning, stacklevel=2)
    return None


def _parts(
    heard: Iterator[Transmission], start: int, end: int, band: tuple[float, float] | None
) -> Iterator[Transmission]:
    """Yield what lies within a clip's time and band of each transmission."""
    for found in heard:
        pulses = found.pulses.clip(start, end)
        if not len(pulses := pulses[pulses[:, 1] > pulses[:, 0]]):
            continue
        found = replace(found, start=int(pulses[0, 0]), end=int(pulses[-1, 1]), pulses=pulses)
        if band is None:
            yield found
        elif (low := max(found.low, band[0])) < (high := min(found.high, band[1])):
            merged = high - low < (found.high - found.low) / 2  # with a neighbour, which the edges keep out
            yield replace(found, low=low, high=high, room=band) if merged else found


def _covered(found: list[Transmission]) -> int:
    """Return how many samples lie in one or more of the transmissions."""
    count = reach = 0
    for each in sorted(found, key=lambda x: x.start):
        count, reach = count + max(each.end - max(each.start, reach), 0), max(reach, each.end)
    return count


def training_windows(survey: Survey, tuner: Tuner, most: int) -> Dataset:
    """Return the windows to train on, and warn of the clips that give none or are taken whole."""
    path, whole = survey.clips.path, survey.undetected_classes()
    data, silent = survey.windows(tuner, whole, most)
    if whole:
        text = f"{path}: no transmissions stand out of the noise in {listed(whole)}, so those clips are taken whole"
        warnings.warn(f"{text}. The classifier may learn their receiver's noise", RecordingWarning, stacklevel=2)
    if len(silent):
        text = f"{path}: {len(silent):,} clips hold no transmission, and are left out: {listed(silent.df[FILE], 3)}"
        warnings.warn(text, RecordingWarning, stacklevel=2)
    assert data is not None
    return data


def windows_of(data: Dataset) -> Segments:
    """Return where the rows of a Dataset from files lie."""
    return cast(Stored, data.df["I"].array).segments


def jittered(windows: Segments, seeds: np.ndarray) -> Segments:
    """Return the windows with the errors of a detector: a little early or late, and some squeezed by a neighbour."""
    assert windows.channel is not None
    shift, lower, upper = (seeds >> 12 * np.arange(3)[:, None]) % 4096 / 4096
    channel = windows.channel.copy()
    channel[:, LOW] += GUARD / channel[:, RATIO] * (8 * lower - 7).clip(0)
    channel[:, HIGH] -= GUARD / channel[:, RATIO] * (8 * upper - 7).clip(0)
    return replace(windows, start=windows.start + ((shift - 0.5) * windows.length / 20).astype(int), channel=channel)


def read_with_noise(
    windows: Segments, size: int, seeds: np.ndarray, snr_db: np.ndarray, gated: np.ndarray
) -> np.ndarray:
    """Return (N, 1, 2, size) windows as another receiver might hear them, with noise that passed the same filter.

    `snr_db` is the pulses' power over the white noise in the model's whole band. `gated` windows first lose their own
    noise between the pulses, since its level would tell which receiver, and so which class, they are from.
    """
    channel, samples, filter_ = windows.channel, read(windows, size).view(np.complex64)[..., 0], channelizer(size, 1.0)
    assert channel is not None
    envelope = ndimage.uniform_filter1d(np.abs(samples).astype(float) ** 2, 16, mode="nearest").clip(0)
    power = np.square(envelope).sum(1, keepdims=True) / (envelope.sum(1, keepdims=True) + 1e-300)
    on = (envelope > power / 8) | ~gated[:, None]
    gate = ndimage.uniform_filter1d(ndimage.maximum_filter1d(1.0 * on, 32), 16, mode="nearest")
    white = [np.random.default_rng(seed).standard_normal(2 * filter_.length, np.float32) for seed in seeds.tolist()]
    low, high = ((channel[:, edge] - channel[:, CENTER]) * channel[:, RATIO] for edge in (LOW, HIGH))
    noise = filter_(np.stack(white).view(np.complex64), 0, low, high) * np.sqrt(
        power / 2 / 10 ** (snr_db[:, None] / 10)
    )
    noisy = samples * gate + noise
    return np.stack([noisy.real, noisy.imag], 1, dtype=np.float32)[:, None]
