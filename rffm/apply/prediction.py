"""Labels and confidences along recordings."""

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from rffm.apply.classifier import Classifier
from rffm.apply.outputs import as_text, new_folder
from rffm.apply.scanning import Recordings, Scan, Window
from rffm.apply.sigmf import Segment, write_annotated
from rffm.recordings import Recording

COLUMNS = "file", "offset", "seconds", "label", "confidence"


class Prediction(NamedTuple):
    window: Window
    label: str | int
    confidence: float  # the softmax's largest value

    @property
    def row(self) -> tuple[str, int, float | None, str | int, float]:
        recording, start, _ = self.window
        seconds = start / recording.sample_rate if recording.sample_rate else None
        return str(recording), start, seconds, self.label, self.confidence


def predict(
    classifier: Classifier,
    recordings: Recordings,
    hop: int | None = None,
    datatype: str | None = None,
    any_rate: bool = False,
) -> pd.DataFrame:
    """A row for each window, with its file, offset, seconds, label and confidence."""
    predictions = _predictions(classifier, recordings, hop, datatype, any_rate)
    return pd.DataFrame((prediction.row for prediction in predictions), columns=list(COLUMNS))


def write_predictions(
    classifier: Classifier,
    recordings: Recordings,
    out: str | Path,
    hop: int | None = None,
    datatype: str | None = None,
    any_rate: bool = False,
    sigmf: bool = True,
    show: Callable[[Recording, Iterator[Segment]], Iterator[Segment]] = lambda _, segments: segments,
) -> None:
    """The same in bounded memory, into a new folder: `windows.csv`, and each recording as annotated SigMF.

    Each recording's segments pass through `show`.
    """
    predictions = _predictions(classifier, recordings, hop, datatype, any_rate)
    with new_folder(out) as folder, (folder / "windows.csv").open("w", newline="", errors="surrogateescape") as file:
        (table := csv.writer(file)).writerow(COLUMNS)

        def tabled(prediction: Prediction) -> Prediction:
            name, start, seconds, label, confidence = prediction.row
            table.writerow([as_text(name), start, seconds, as_text(label), f"{confidence:.4f}"])
            return prediction

        for recording, along in itertools.groupby(map(tabled, predictions), attrgetter("window.recording")):
            segments = show(recording, _segments(along, classifier.input_samples))
            if sigmf:
                write_annotated(recording, segments, folder)
            for _ in segments:
                pass


def _predictions(
    classifier: Classifier, recordings: Recordings, hop: int | None, datatype: str | None, any_rate: bool
) -> Iterator[Prediction]:
    scan, labels = Scan(classifier, recordings, hop, datatype), classifier.card.labels
    if not any_rate:
        classifier.check_rates({recording: recording.sample_rate for recording in scan.recordings})
    return (
        Prediction(window, labels[index], confidence)
        for windows, logits in scan
        for window, confidence, index in zip(windows, *(x.tolist() for x in logits.softmax(1).max(1)), strict=True)
    )


def _segments(predictions: Iterable[Prediction], size: int) -> Iterator[Segment]:
    """Windows that touch and share a label become one, with their mean confidence. It starts where the last ends."""
    last, count = None, 0
    for window, label, confidence in predictions:
        start, end = window.start, window.start + size
        if last and (last.label, last.stretch) == (label, window.stretch) and start <= last.end:
            count += 1
            last = last._replace(end=end, confidence=last.confidence + (confidence - last.confidence) / count)
            continue
        if last:
            yield last
        last, count = Segment(max(start, last.end if last else 0), end, label, confidence, window.stretch), 1
    if last:
        yield last
