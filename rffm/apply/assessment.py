"""A stored classifier against labelled recordings."""

import json
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from rffm.apply.classifier import SILENCE, UNKNOWN, Classifier, Decisions, WithEmbedding
from rffm.data.classes import Labels
from rffm.data.columns import FILE, RAILS, RECORDING, TRANSMISSION, column_of
from rffm.data.dataset import Dataset
from rffm.data.encoder import Encoder
from rffm.data.labelled import Clips
from rffm.data.transmissions import Survey
from rffm.errors import listed
from rffm.files import new_folder
from rffm.nn.eval import Evaluation
from rffm.nn.eval.evaluation import outputs_on
from rffm.recordings import RecordingWarning, short_names
from rffm.report.classifier import draw_accuracy, draw_confusion

TRAINED_ON, ALL_SEEN = "TrainedOn", "these are the recordings that the classifier was trained on"
WORST_SHOWN = 5  # recordings


@dataclass(frozen=True, eq=False, repr=False)
class Assessment(Evaluation):
    """An Evaluation whose rows may be transmissions, and whose classes may go on with `unknown` and `silence`."""

    unit: str  # what a row is
    foreign: np.ndarray  # whether its true class is none of the classifier's
    rejected: np.ndarray  # whether it is called unknown
    silent: np.ndarray  # whether it is a clip in which nothing was found
    silence: float | None = None  # the fraction of the samples that lie in no transmission

    @property
    def loss(self) -> float:
        """The mean cross-entropy of the rows that have a known class and a signal."""
        return float(pd.Series(self.losses).mean())

    @property
    def figures(self) -> dict[str, tuple[int, int]]:
        """The counts that say whether a monitor can be trusted, each with the count that it is a part of."""
        known, heard, named = ~self.foreign, ~self.silent, ~self.silent & ~self.rejected
        pairs = {
            "known named rightly": (named & (self.ranks == 0), known),
            "known called unknown": (self.rejected, known),
            "known not detected": (self.silent, known),
            "unknown called unknown": (self.rejected, self.foreign & heard),
            "false alarms": (named, self.foreign),
        }
        return {name: (int((part & whole).sum()), int(whole.sum())) for name, (part, whole) in pairs.items()}


def assess(
    classifier: Classifier,
    labelled: str | Path,
    datatype: str | None = None,
    sample_rate: float | None = None,
    labels: Labels | None = None,
    any_rate: bool = False,
    columns: Iterable[str] = (),
) -> Assessment:
    """Score a classifier on the recordings that it was not trained on. They must have the `columns`.

    They may lack some of its classes. Any others, noise among them, should get none of its labels.
    """
    classifier.expect_classes()
    card, tuner = classifier.card, classifier.tuner(any_rate)
    clips = Clips.of(labelled, datatype, sample_rate, labels)
    if not any_rate:
        classifier.check_rates({recording: recording.sample_rate for recording in clips.segments.recordings})
    survey, silence = Survey(clips, card.inputs != "windows"), None
    if tuner.filtered or survey.is_bursty(trimmed=False):
        data, silent = survey.windows(tuner, card.undetected if tuner.filtered else survey.undetected_classes())
        df = pd.concat([data.df, silent.df] if data and silent else [(data or silent).df], ignore_index=True)
        df, silence = df if data else df.assign(**{TRANSMISSION: np.nan}), survey.silent_fraction()
    else:
        df = clips.tiled(tuner).df
    known = {str(label): label for label in card.labels}  # those of files are always text
    df = df.assign(**{card.label_name: df[clips.le.label_name].map(lambda label: known.get(label, label))})
    for column in columns:  # now, and not after an hour
        column_of(df, column)
    return replace(score(classifier, Dataset(_unseen(df, classifier))), silence=silence)


def score(classifier: Classifier, data: Dataset) -> Assessment:
    """Judge each transmission of the data, or each window if it has none. A row of no transmission is silence.

    Windows of known classes alone are scored among those classes, as benchmarks of modulations are.
    """
    card, df, pooled = classifier.card, data.df.drop(columns=RAILS), TRANSMISSION in data.df
    heard = df[TRANSMISSION].notna().to_numpy() if pooled else np.ones(len(df), bool)
    model = WithEmbedding(classifier)
    batches = outputs_on(model, data.select(heard)) if heard.any() else ()
    if pooled:
        groups = torch.from_numpy(pd.factorize(df[TRANSMISSION][heard])[0])
        decisions = classifier.decide(torch.cat([x for _, x in batches] or [torch.empty(0, model.n_classes)]), groups)
        df = pd.concat([df[heard].drop_duplicates(TRANSMISSION), df[~heard]])
    else:
        decisions = Decisions(*map(torch.cat, zip(*(classifier.decide(x) for _, x in batches), strict=True)))

    count, extra = len(decisions.classes), (0, len(df) - len(decisions.classes))
    labels = pd.Index(card.labels).get_indexer(pd.Index(column_of(df, card.label_name)))
    foreign, silent, rejected = labels < 0, np.arange(len(df)) >= count, np.pad(decisions.unknown.numpy(), extra)
    truth, order = (
        torch.from_numpy(labels[:count].clip(0)),
        decisions.logits.argsort(dim=1, descending=True, stable=True),
    )
    predictions, ranks = (np.pad(x.numpy(), extra) for x in (order[:, 0], (order == truth[:, None]).nonzero()[:, 1]))
    losses = np.pad(F.cross_entropy(decisions.logits.double(), truth, reduction="none").numpy(), extra)
    names, losses[foreign | silent] = list(card.labels), np.nan
    if pooled or foreign.any():
        for name, true, said in (UNKNOWN, foreign & ~silent, rejected), (SILENCE, foreign & silent, silent):
            if true.any() or said.any():
                names += [name] * (name not in names)
                labels[true] = predictions[said] = names.index(name)
        ranks = np.where(predictions == labels, 0, np.where(foreign | rejected | silent, len(names), ranks))
    le, unit = Encoder(names, card.label_name), "transmissions" if pooled else "windows"
    return Assessment(df, le, labels, predictions, ranks, losses, unit, foreign, rejected, silent)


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


def as_text(evaluation: Assessment, columns: Iterable[str]) -> str:
    """Return the report: the mean over classes first, then tables by class, by each column and by recording."""
    classes, unit, silence = evaluation.classes, evaluation.unit, evaluation.silence
    figures = {name: pair for name, pair in evaluation.figures.items() if pair[0] or (pair[1] and name[:6] != "known ")}
    scored = int((classes["count"] > 0).sum())
    total = scored + sum(name not in (UNKNOWN, SILENCE) for name in classes.index[classes["count"] == 0])
    shown = [] if evaluation.foreign.any() else [evaluation.le.label_name]
    lines = [
        f"accuracy {evaluation.mean_accuracy:.1%} as the mean over {scored} of {total} classes, "
        f"and {evaluation.accuracy:.1%} over all {len(evaluation.labels):,} {unit}",
        *([ALL_SEEN] if TRAINED_ON in evaluation.df else []),
        *([] if silence is None else [f"{silence:.0%} of the samples are silence"]),
        *(f"{name}: {part:,} of {whole:,} ({part / whole:.1%})" for name, (part, whole) in figures.items()),
        _table(evaluation.le.label_name, classes),
        *(_table(column, evaluation.by(column)) for column in columns if column not in shown),
    ]
    if FILE in evaluation.df:
        recordings = evaluation.recordings
        right = f"{recordings['vote'].sum():,} of {len(recordings):,}"
        lines.append(f"\nby recording, the vote of its {unit} is right for {right} ({recordings['vote'].mean():.1%})")
        if len(worst := recordings[recordings["accuracy"] < 1].nsmallest(WORST_SHOWN, "accuracy")):
            names = worst["file"].map(short_names(recordings["file"])) + ", " + worst["label"].astype(str)
            lines.append(_table("the worst", worst.set_index(names)[["accuracy", "count"]]))
    return "\n".join(lines)


def _table(title: str, table: pd.DataFrame) -> str:
    """Return rows of fractions as percentages, with a last column of counts."""
    width = max(len(str(value)) for value in [title, *table.index])
    lines = [f"\n{title:<{width}}" + "".join(f"{name:>11}" for name in table.columns)]
    for value, *fractions, count in table.itertuples():
        cells = ["-" if pd.isna(x) else f"{x:.1%}" for x in fractions] + [f"{count:,}"]
        lines.append(f"{value!s:<{width}}" + "".join(f"{cell:>11}" for cell in cells))
    return "\n".join(lines)


def as_json(evaluation: Assessment, columns: Iterable[str]) -> str:
    def rows(table: pd.DataFrame) -> Any:
        return json.loads(table.to_json(orient="records", double_precision=15))  # NaN becomes null

    report = {
        "mean_accuracy": evaluation.mean_accuracy,
        "accuracy": evaluation.accuracy,
        "count": len(evaluation.labels),
        "unit": evaluation.unit,
        "loss": None if np.isnan(evaluation.loss) else evaluation.loss,
        "silence": evaluation.silence,
        **{
            name.replace(" ", "_"): part / whole if whole else None
            for name, (part, whole) in evaluation.figures.items()
        },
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
