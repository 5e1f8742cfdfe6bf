"""A stored classifier against labelled recordings."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rffm.apply.classifier import Classifier
from rffm.data.classes import Labels
from rffm.data.columns import FILE, SAMPLE_RATE, column_of
from rffm.data.dataset import Dataset
from rffm.data.labelled import load_labelled
from rffm.errors import UnknownLabelError, listed
from rffm.files import new_folder
from rffm.nn.eval import Evaluation, evaluate
from rffm.report.classifier import draw_accuracy, draw_confusion


def assess(
    classifier: Classifier,
    labelled: str | Path,
    datatype: str | None = None,
    sample_rate: float | None = None,
    labels: Labels | None = None,
    any_rate: bool = False,
    columns: Iterable[str] = (),
) -> Evaluation:
    """The data may lack some of the classifier's classes, and may have no others. It must have the `columns`."""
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
    return evaluate(classifier, Dataset(df), classifier.encoder, batch_size=None)


def as_text(evaluation: Evaluation, columns: Iterable[str]) -> str:
    """The accuracy overall, and a table for each column."""
    lines = [f"accuracy {evaluation.accuracy:.1%}, on {len(evaluation.labels):,} windows"]
    for column in columns:
        table = evaluation.by(column)
        width = max(len(str(value)) for value in [column, *table.index])
        lines.append(f"\n{column:<{width}}  accuracy  windows")
        lines += [f"{value!s:<{width}}  {share:8.1%}  {count:7,}" for value, share, count in table.itertuples()]
    return "\n".join(lines)


def as_json(evaluation: Evaluation, columns: Iterable[str]) -> str:
    def rows(column: str) -> Any:
        table = evaluation.by(column).rename_axis("value").reset_index()
        return json.loads(table.to_json(orient="records", double_precision=15))  # NaN becomes null

    report = {
        "accuracy": evaluation.accuracy,
        "count": len(evaluation.labels),
        "loss": evaluation.loss,
        "by": {column: rows(column) for column in columns},
        "labels": evaluation.le.labels,
        "confusion": evaluation.counts.tolist(),
    }
    return json.dumps(report)


def draw_assessment(evaluation: Evaluation, column: str, name: str, out: str | Path) -> None:
    """Into a new folder: `confusion.png`, and `accuracy.png` against the column."""
    by = evaluation.by(column)
    with new_folder(out) as folder:
        draw_confusion(evaluation.counts, evaluation.le.labels, folder / "confusion.png")
        draw_accuracy({name: (by.index.tolist(), by["accuracy"].tolist())}, column, folder / "accuracy.png")
