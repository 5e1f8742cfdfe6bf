"""Labels and confidences along recordings."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rffm.apply.classifier import Classifier
from rffm.apply.outputs import windows_table
from rffm.apply.scanning import Recordings, Scan, open_all
from rffm.apply.segments import Prediction, Summary, segments_of
from rffm.apply.sigmf import annotating
from rffm.files import new_folder
from rffm.recordings import file_stems
from rffm.recordings.finding import IGNORE

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ["file", "offset", "seconds", "label", "confidence"]


def predict(
    classifier: Classifier,
    recordings: Recordings,
    hop: int | None = None,
    datatype: str | None = None,
    sample_rate: float | None = None,
    any_rate: bool = False,
) -> "pd.DataFrame":
    """A row for each window, with its file, offset, seconds, label and confidence."""
    import pandas as pd  # the command does without it

    scan = Scan(classifier, open_all(recordings, datatype, sample_rate), hop)
    return pd.DataFrame(map(_row, _predictions(classifier, scan, any_rate)), columns=COLUMNS)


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
    """The same in bounded memory, into a new folder: `windows.csv`, and each recording as annotated SigMF."""
    scan = Scan(classifier, open_all(recordings, datatype, sample_rate), hop)
    names, summaries = file_stems(scan.recordings), []
    with new_folder(out) as folder, windows_table(folder, COLUMNS) as add_row:
        if sigmf:
            (folder / IGNORE).touch()  # or a search of a folder above would take these guesses for labels
        predictions = _tabled(_predictions(classifier, scan, any_rate), add_row)
        for recording, along in itertools.groupby(predictions, lambda prediction: prediction.window.recording):
            summary, segments = Summary(recording), segments_of(along, scan.size)
            if sigmf:
                segments = annotating(segments, recording, folder, names[recording])
            for segment in segments:
                summary.add(segment)
            summaries.append(summary)
    return summaries


def _predictions(classifier: Classifier, scan: Scan, any_rate: bool) -> Iterator[Prediction]:
    classifier.expect_classes()
    if not any_rate:
        classifier.check_rates({recording: recording.sample_rate for recording in scan.recordings})
    for windows, logits in scan:
        confidences, classes = logits.softmax(1).max(1)
        yield from map(Prediction, windows, classifier.encoder.decode(classes), confidences.tolist())


def _row(prediction: Prediction) -> tuple[str, int, float | None, str | int, float]:
    (recording, start, _), label, confidence = prediction
    seconds = start / recording.sample_rate if recording.sample_rate else None
    return str(recording), start, seconds, label, confidence


def _tabled(predictions: Iterable[Prediction], add_row: Callable[[Sequence[object]], None]) -> Iterator[Prediction]:
    for prediction in predictions:
        *cells, confidence = _row(prediction)
        add_row([*cells, f"{confidence:.4f}"])
        yield prediction
