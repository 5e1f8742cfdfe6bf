"""What is on the air in some recordings: an event for each transmission, and a label for each window."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from rffm.apply.classifier import SILENCE, Classifier, WithEmbedding
from rffm.apply.monitor import FIELDS, Event, Monitor
from rffm.apply.scanning import Recordings, check_lengths, open_all, scan
from rffm.data.reading import chunks, read
from rffm.data.segments import Segments
from rffm.data.transmissions import SHORTEST_CAPTURE
from rffm.display import Display
from rffm.dsp import detect, is_like_noise
from rffm.errors import check_count
from rffm.files import new_folder, new_table, unused
from rffm.recordings import Recording, file_stems, write_sigmf
from rffm.recordings.finding import IGNORE
from rffm.recordings.recording import capture_at
from rffm.recordings.writing import FULL_BAND
from rffm.report import Box, draw_spectrogram

COLUMNS = ["file", "offset", "seconds", "label", "confidence"]
MOST_KEPT, MOST_PICTURES = 300, 20  # events in a summary and its picture; recordings that are drawn
PROBES, PROBE_SAMPLES = 32, 1024  # that show whether a capture is mostly noise
CPU_CHUNK, GPU_CHUNK = 1 << 20, 1 << 24  # samples whose transmissions are classified together


class Window(NamedTuple):
    start: int
    label: str | int
    confidence: float  # NaN for silence


Result = tuple[Recording, Window | Event]


@dataclass
class Summary:
    """What was found in a recording, in a size that does not grow with its length."""

    recording: Recording
    first: list[Event] = field(default_factory=list)
    events: Counter[str | int] = field(default_factory=Counter)  # under each label
    windows: Counter[str | int] = field(default_factory=Counter)


def predict(
    classifier: Classifier,
    recordings: Recordings,
    hop: int | None = None,
    datatype: str | None = None,
    sample_rate: float | None = None,
    any_rate: bool = False,
) -> pd.DataFrame:
    """Return a row for each window, with its file, offset, seconds, label and confidence."""
    results = _results(classifier, open_all(recordings, datatype, sample_rate), hop, any_rate)
    return pd.DataFrame([_row(recording, x) for recording, x in results if isinstance(x, Window)], columns=COLUMNS)


def find_transmissions(
    classifier: Classifier,
    recordings: Recordings,
    datatype: str | None = None,
    sample_rate: float | None = None,
    any_rate: bool = False,
) -> pd.DataFrame:
    """Return a row for each transmission, with the columns of `transmissions.csv`."""
    results = _results(classifier, open_all(recordings, datatype, sample_rate), None, any_rate)
    rows = [[str(recording), *x.row().values()] for recording, x in results if isinstance(x, Event)]
    return pd.DataFrame(rows, columns=["file", *FIELDS])


def write_predictions(
    classifier: Classifier,
    recordings: Recordings,
    out: str | Path,
    hop: int | None = None,
    datatype: str | None = None,
    sample_rate: float | None = None,
    any_rate: bool = False,
    sigmf: bool = True,
) -> list[Summary]:
    """Write both tables, annotated SigMF and spectrograms into a new folder, in bounded memory."""
    opened = open_all(recordings, datatype, sample_rate)
    names, summaries = file_stems(opened), list[Summary]()
    with (
        new_folder(out) as folder,
        new_table(folder / "windows.csv", COLUMNS) as add_window,
        new_table(folder / "transmissions.csv", ["file", *FIELDS]) as add_event,
    ):
        if sigmf:
            (folder / IGNORE).touch()  # or a search of a folder above would take these guesses for labels
        for recording, results in itertools.groupby(_results(classifier, opened, hop, any_rate), lambda x: x[0]):
            summaries.append(summary := Summary(recording))
            data = unused(folder, names[recording], ".sigmf-data")
            described = {"core:description": f"{recording}, with labels that a model predicted."}
            with write_sigmf(data, recording, described) if sigmf else contextlib.nullcontext() as annotations:
                for _, result in results:
                    if isinstance(result, Window):
                        summary.windows[result.label] += 1
                        *cells, confidence = _row(recording, result)
                        add_window([*cells, "" if math.isnan(confidence) else f"{confidence:.4f}"])
                        continue
                    summary.events[result.label] += 1
                    summary.first += [result] * (len(summary.first) < MOST_KEPT)
                    add_event([str(recording), *result.row().values()])
                    if annotations:
                        annotations.add(result.start, result.end - result.start, str(result.label), *_box(result))
            if len(summaries) <= MOST_PICTURES and not recording.examples:
                _draw(summary, unused(folder, names[recording], ".png"))
    return summaries


def _results(classifier: Classifier, recordings: list[Recording], hop: int | None, any_rate: bool) -> Iterator[Result]:
    """Yield the windows and the events of one recording after another, each kind in order of its start."""
    classifier.expect_classes()
    check_count("hop", 1 if hop is None else hop)
    if not any_rate:
        classifier.check_rates({recording: recording.sample_rate for recording in recordings})
    segments, tuner = Segments.of(recordings), classifier.tuner(any_rate)
    fits = tuner.sliding(segments).counts > 0
    check_lengths(segments, fits, tuner.size)
    segments = segments[fits]
    detected = np.full(len(segments), tuner.filtered)
    if not tuner.filtered and classifier.card.inputs != "windows":
        long = np.flatnonzero((segments.length >= SHORTEST_CAPTURE) & segments.each(lambda x: x.examples is None))
        detected[long] = [_has_silence(segments[[row]], classifier.card.inputs == "faint clips") for row in long]

    with Display(int(tuner.sliding(segments, hop, to_end=True).counts.sum()), "window", stderr=True) as display:
        done = 0
        for rows in np.split(np.arange(len(segments)), np.flatnonzero(np.diff(detected)) + 1):
            classify = _detected if detected[rows[0]] else _throughout
            for recording, result in classify(classifier, segments[rows], hop, any_rate):
                yield recording, result
                if isinstance(result, Window) and (done := done + 1) % 256 == 0:
                    display.show(done)


def _has_silence(capture: Segments, faint: bool) -> bool:
    """Return whether a capture is mostly noise. For a classifier of faint signals, it must also hold a burst."""
    ((recording, start, length),) = capture
    probes = capture[np.zeros(PROBES, int)].windows(PROBE_SAMPLES, np.arange(PROBES) / PROBES)
    if is_like_noise(read(probes, PROBE_SAMPLES).view(np.complex64)[..., 0].astype(complex)).mean() <= 1 / 3:
        return False
    return not faint or any(detect(chunks(recording, start, length), recording.sample_rate))


def _detected(classifier: Classifier, captures: Segments, hop: int | None, any_rate: bool) -> Iterator[Result]:
    """Classify each capture's transmissions. A window gets the label of the strongest that it overlaps."""
    size = CPU_CHUNK if classifier.device.type == "cpu" else GPU_CHUNK
    for recording, first, length in captures:
        center = capture_at(recording.captures, first).center_frequency
        monitor = Monitor(classifier, recording.sample_rate, center, any_rate, check=False)
        span = classifier.tuner(any_rate).span(recording.sample_rate)
        starts = itertools.chain(range(0, length - span, hop or span), [length - span, length])  # the last never fits
        start, waiting, recent = next(starts), list[Event](), list[Event]()
        for chunk in itertools.chain(chunks(recording, first, length, size), [None]):
            whole = chunk is None and length < SHORTEST_CAPTURE and not _is_noise(recording, first, length)
            ended = monitor.finish(whole) if chunk is None else monitor.push(chunk)
            settled = length if chunk is None else monitor.settled
            waiting, recent = sorted(waiting + ended, key=lambda x: x.start), recent + ended
            while waiting and waiting[0].start < settled:
                event = waiting.pop(0)
                yield recording, event._replace(start=first + event.start, end=first + event.end)
            recent = sorted((x for x in recent if x.end > start), key=lambda x: -(x.snr_db or 0))
            while start + span <= settled:
                over = next((x for x in recent if x.start < start + span and x.end > start), None)
                label, confidence = (over.label, over.confidence) if over else (SILENCE, math.nan)
                yield recording, Window(first + start, label, confidence)
                start = next(starts)


def _is_noise(recording: Recording, start: int, length: int) -> bool:
    return bool(is_like_noise(recording.read(start, length).astype(complex)[None])[0])


def _throughout(classifier: Classifier, captures: Segments, hop: int | None, any_rate: bool) -> Iterator[Result]:
    """Classify every window. Those that touch and agree are one event, and those that disagree halve their overlap."""

    def windows() -> Iterator[tuple[int, int, Window]]:
        sliding = classifier.tuner(any_rate).sliding(captures, hop, to_end=True)
        for batch, rows, constant, outputs in scan(WithEmbedding(classifier), sliding):
            decisions = classifier.decide(outputs)
            each = map(Window, batch.start.tolist(), classifier.names(decisions), decisions.confidences.tolist())
            found = (Window(x.start, SILENCE, math.nan) if flat else x for x, flat in zip(each, constant, strict=True))
            yield from zip(rows.tolist(), batch.end.tolist(), found, strict=True)

    for row, along in itertools.groupby(windows(), lambda x: x[0]):
        recording, last, count = captures.recordings[captures.source[row]], None, 0
        for _, end, window in along:
            yield recording, window
            start, label, confidence = window
            if last and start <= last.end and label == last.label:
                count += 1
                last = last._replace(end=end, confidence=last.confidence + (confidence - last.confidence) / count)
                continue
            if last and not math.isnan(last.confidence):
                start = max(start, (start + last.end) // 2)
                yield recording, last._replace(end=min(start, last.end))
            last, count = Event(start, end, label, confidence, recording.sample_rate), 1
        if last and not math.isnan(last.confidence):
            yield recording, last


def _row(recording: Recording, window: Window) -> tuple[str, int, float | None, str | int, float]:
    seconds = window.start / recording.sample_rate if recording.sample_rate else None
    return str(recording), window.start, seconds, window.label, window.confidence


def _box(event: Event) -> tuple[dict[str, str | float], tuple[float, float] | None]:
    """Return an annotation's further fields, and its band in Hz from the center."""
    fields: dict[str, str | float] = {
        "core:comment": f"confidence {event.confidence:.2f}",
        "core:generator": "rffm predict",
        "rffm:confidence": round(event.confidence, 4),
    }
    if event.snr_db is not None:
        fields["rffm:snr_db"] = round(event.snr_db, 1)
    if not (event.band and (rate := event.sample_rate)):
        return fields, None
    low, high = event.band
    return fields, (low * rate, (min(high, FULL_BAND) if high - low > FULL_BAND else high) * rate)


def _draw(summary: Summary, out: Path) -> None:
    """Draw the recording, as far as the summary holds its events."""
    x, complete = summary.recording, summary.events.total() == len(summary.first)
    length = len(x) if complete else max(event.end for event in summary.first)
    boxes = [
        Box(event.start, event.end, *(event.band or (-FULL_BAND, FULL_BAND)), str(event.label))
        for event in summary.first
    ]
    retunes = [at for at in x.retunes if at < length]
    title = x.name if complete else f"{x.name}: the first {len(boxes):,} transmissions"
    draw_spectrogram(x.read, length, out, title, x.sample_rate, x.center_frequency, retunes, boxes)
