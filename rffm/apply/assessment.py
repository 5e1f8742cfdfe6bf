"""A stored classifier against labelled recordings."""

from pathlib import Path

from rffm.apply.classifier import Classifier
from rffm.apply.outputs import new_folder
from rffm.data.classes import Labels
from rffm.data.columns import FILE, SAMPLE_RATE
from rffm.data.dataset import Dataset
from rffm.data.labelled import load_labelled
from rffm.errors import UnknownLabelError, listed
from rffm.nn.eval import Evaluation, evaluate
from rffm.report.classifier import draw_accuracy, draw_confusion


def assess(
    classifier: Classifier,
    labelled: str | Path,
    datatype: str | None = None,
    labels: Labels | None = None,
    any_rate: bool = False,
) -> Evaluation:
    """The data may lack some of the classifier's classes, and may have no others."""
    (data, le), known = load_labelled(labelled, classifier.input_samples, datatype, labels=labels), classifier.encoder
    if unknown := [label for label in le.labels if label not in map(str, known.labels)]:
        raise UnknownLabelError(
            f"{labelled}: the classifier does not know {listed(unknown)}. Its classes are {listed(known.labels)}"
        )
    if not any_rate:
        rates = data.df.drop_duplicates(SAMPLE_RATE).dropna(subset=SAMPLE_RATE)
        classifier.check_rates(dict(zip(rates[FILE], rates[SAMPLE_RATE], strict=True)))
    column = data.df[le.label_name].map({str(label): label for label in known.labels})
    return evaluate(classifier, Dataset(data.df.assign(**{known.label_name: column})), known)


def draw_assessment(evaluation: Evaluation, column: str, name: str, out: str | Path) -> None:
    """Into a new folder: `confusion.png`, and `accuracy.png` against the column."""
    by = evaluation.by(column)
    with new_folder(out) as folder:
        draw_confusion(evaluation.counts, evaluation.le.labels, folder / "confusion.png")
        draw_accuracy({name: (by.index.tolist(), by["accuracy"].tolist())}, column, folder / "accuracy.png")
