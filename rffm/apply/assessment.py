"""A stored classifier against labelled recordings."""

import json
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from rffm.apply.classifier import Classifier
from rffm.data.classes import Labels
from rffm.data.columns import FILE, RECORDING, SAMPLE_RATE, column_of
from rffm.data.dataset import Dataset
from rffm.data.labelled import load_labelled
from rffm.errors import UnknownLabelError, listed
from rffm.files import new_folder
from rffm.nn.eval import Evaluation, evaluate
from rffm.recordings import RecordingWarning, short_names
from rffm.report.classifier import draw_accuracy, draw_confusion

TRAINED_ON, ALL_SEEN = "TrainedOn", "these are the recordings that the classifier was trained on"
WORST_SHOWN = 5  # recordings


def assess(
    classifier: Classifier,
    labelled: str | Path,
    datatype: str | None = None,
    sample_rate: float | None = None,
    labels: Labels | None = None,
    any_rate: bool = False,
    columns: Iterable[str] = (),
) -> Evaluation:
    """Score a classifier on the recordings that it was not trained on.

    They may lack some of its classes, and may have no others. They must have the `columns`.
    """
    classifier.expect_classes()
    data, le = load_labelled(labelled, classifier.input_samples, datatype, sample_rate, labels)
    known = {str(label): label for label in classifier.card.labels}  # those of files are always text
    if unknown := [label for label in le.labels if label not in known]:
        raise UnknownLabelError(
            f"{labelled}: the classifier does not know {listed(unknown)}. Its classes are {listed(known)}"
        )
    if not any_rate:
        files = data.df.drop_duplicates(FILE)
        classifier.check_rates(dict(zip(files[FILE], files[SAMPLE_RATE].fillna(0), strict=True)))
    df = data.df.assign(**{classifier.card.label_name: data.df[le.label_name].map(known)})
    for column in columns:  # now, and not after an hour
        column_of(df, column)
    return evaluate(classifier, Dataset(_unseen(df, classifier)), classifier.encoder, batch_size=None)


def _unseen(df: pd.DataFrame, classifier: Classifier) -> pd.DataFrame:
    """Return the rows of recordings that the classifier was not trained on or, if there are none, all rows, marked."""
    seen = df[RECORDING].isin(classifier.trained_on.numpy())
    if seen.all():
        warnings.warn(f"{ALL_SEEN}, so the score says nothing of new ones", RecordingWarning, stacklevel=3)
        return df.assign(**{TRAINED_ON: True})
    if seen.any():
        text = f"{seen.sum():,} of {len(df):,} windows are left out, because the classifier was trained on them"
        warnings.warn(f"{text}: {listed(df[FILE][seen].unique(), 3)}", RecordingWarning, stacklevel=3)
    return df[~seen]


def as_text(evaluation: Evaluation, columns: Iterable[str]) -> str:
    """Return the report: the mean over classes first, then tables by class, by each column and by recording."""
    classes = evaluation.classes
    scored = int((classes["count"] > 0).sum())
    lines = [
        f"accuracy {evaluation.mean_accuracy:.1%} as the mean over {scored} of {len(classes)} classes, "
        f"and {evaluation.accuracy:.1%} over all {len(evaluation.labels):,} windows",
        *([ALL_SEEN] if TRAINED_ON in evaluation.df else []),
        _table(evaluation.le.label_name, classes),
        *(_table(column, evaluation.by(column)) for column in columns if column != evaluation.le.label_name),
    ]
    if FILE in evaluation.df:
        recordings = evaluation.recordings
        right = f"{recordings['vote'].sum():,} of {len(recordings):,}"
        lines.append(f"\nby recording, the vote of its windows is right for {right} ({recordings['vote'].mean():.1%})")
        if len(worst := recordings[recordings["accuracy"] < 1].nsmallest(WORST_SHOWN, "accuracy")):
            names = worst["file"].map(short_names(recordings["file"])) + ", " + worst["label"].astype(str)
            lines.append(_table("the worst", worst.set_index(names)[["accuracy", "count"]]))
    return "\n".join(lines)


def _table(title: str, table: pd.DataFrame) -> str:
    """Return rows of fractions as percentages, with a last column of counts."""
    width = max(len(str(value)) for value in [title, *table.index])
    lines = [f"\n{title:<{width}}" + "".join(f"{name:>11}" for name in [*table.columns[:-1], "windows"])]
    for value, *fractions, count in table.itertuples():
        cells = ["-" if pd.isna(x) else f"{x:.1%}" for x in fractions] + [f"{count:,}"]
        lines.append(f"{value!s:<{width}}" + "".join(f"{cell:>11}" for cell in cells))
    return "\n".join(lines)


def as_json(evaluation: Evaluation, columns: Iterable[str]) -> str:
    def rows(table: pd.DataFrame) -> Any:
        return json.loads(table.to_json(orient="records", double_precision=15))  # NaN becomes null

    report = {
        "mean_accuracy": evaluation.mean_accuracy,
        "accuracy": evaluation.accuracy,
        "count": len(evaluation.labels),
        "loss": evaluation.loss,
        "trained_on": TRAINED_ON in evaluation.df,
        "classes": rows(evaluation.classes.rename_axis("label").reset_index()),
        "recordings": rows(evaluation.recordings),
        "by": {column: rows(evaluation.by(column).rename_axis("value").reset_index()) for column in columns},
        "labels": evaluation.le.labels,
        "confusion": evaluation.counts.tolist(),
    }
    return json.dumps(report)


def draw_assessment(evaluation: Evaluation, column: str, name: str, out: str | Path) -> None:
    """Into a new folder: `confusion.png`, and `accuracy.png` against the column."""
    by = evaluation.by(column)
    with new_folder(out) as folder:
        draw_confusion(evaluation.counts, evaluation.le.labels, folder / "confusion.png")
        ticks = [*short_names(by.index).values()] if column == FILE else by.index.tolist()
        draw_accuracy({name: (ticks, by["accuracy"].tolist())}, column, folder / "accuracy.png")
