"""One pass of inference, and every figure that follows from it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rffm.data.columns import FILE, RAILS, column_of
from rffm.data.dataset import Dataset, Mask
from rffm.data.encoder import Encoder
from rffm.errors import ArgumentError, NonFiniteError, check_count
from rffm.nn.model import Model
from rffm.nn.model.base import examples_at_once, infer


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The arrays have a value for each row of `df`, the metadata of the examples that were evaluated."""

    df: pd.DataFrame
    le: Encoder
    labels: np.ndarray  # the true class's index
    predictions: np.ndarray
    ranks: np.ndarray  # of the true class among the outputs, from 0
    losses: np.ndarray

    @property
    def accuracy(self) -> float:
        return self.top_k(1)

    @property
    def mean_accuracy(self) -> float:
        """The mean recall of the classes that have examples. A large class cannot hide the others' errors in it."""
        return float(self.classes["recall"].mean())

    @property
    def classes(self) -> pd.DataFrame:
        """Each class's "precision", "recall" and "count". Where there is nothing to divide by, it is NaN."""
        counts = pd.DataFrame(self.counts, self.le.labels, self.le.labels)
        right, count = np.diag(counts), counts.sum(axis=1)
        return pd.DataFrame({"precision": right / counts.sum(), "recall": right / count, "count": count})

    @property
    def recordings(self) -> pd.DataFrame:
        """For each file and class: the "accuracy" and "count" of its windows, and whether their "vote" is right."""
        keys = [column_of(self.df, FILE).to_numpy(), self.labels]
        votes = pd.crosstab(keys, self.predictions)
        files, labels = (votes.index.get_level_values(level) for level in range(2))
        accuracy = pd.Series(self.ranks == 0).groupby(keys).mean().to_numpy()
        table = pd.DataFrame({"file": files, "label": self.le.decode(labels.to_numpy()), "accuracy": accuracy})
        return table.assign(count=votes.sum(axis=1).to_numpy(), vote=votes.idxmax(axis=1).to_numpy() == labels)

    @property
    def loss(self) -> float:
        """The mean cross-entropy."""
        return float(self.losses.mean(dtype=np.float64))

    @property
    def counts(self) -> np.ndarray:
        """How many examples of each true class (row) were given each class (column), in the encoder's order."""
        n = len(self.le)
        return np.bincount(self.labels * n + self.predictions, minlength=n * n).reshape(n, n)

    @property
    def confusion(self) -> np.ndarray:
        """`counts` with each row divided by its sum. A class without examples has a row of zeros."""
        counts = self.counts
        return counts / counts.sum(1, keepdims=True).clip(1)

    def top_k(self, k: int) -> float:
        """Return the fraction of examples whose class is among the `k` largest outputs. A tie goes to the first."""
        check_k(k, self.le)
        return float((self.ranks < k).mean())

    def by(self, column: str, sort: bool = True) -> pd.DataFrame:
        """Return the "accuracy" and "count" for each value in the column, NaN included. The values are the index."""
        right = pd.Series(self.ranks == 0, self.df.index)
        groups = right.groupby(column_of(self.df, column), sort=sort, dropna=False, observed=True)
        return pd.DataFrame({"accuracy": groups.mean(), "count": groups.size()})

    def __repr__(self) -> str:
        overall = f"{self.accuracy:.1%} of {len(self.labels):,} examples"
        return f"Evaluation({self.mean_accuracy:.1%} over classes, {overall})"


def evaluate(
    model: Model, data: Dataset, le: Encoder, batch_size: int | None = 512, mask: Mask | None = None
) -> Evaluation:
    """Run the model on the data, and leave it in eval mode. `le` is its encoder, and may have classes the data lacks.

    `batch_size` is an upper limit. With None, batches are as large as suits the device.
    """
    if batch_size is not None:
        check_count("batch_size", batch_size)
    check_fit(model, data, le)
    data = data if mask is None else data.select(data.positions(mask))
    labels = data.labels(le)
    predictions, ranks, losses = np.empty_like(labels), np.empty_like(labels), np.empty(len(labels))
    for rows, logits in outputs_on(model, data, batch_size):
        y, order = torch.from_numpy(labels[rows]), logits.argsort(dim=1, descending=True, stable=True)
        predictions[rows], ranks[rows] = order[:, 0].numpy(), (order == y[:, None]).nonzero()[:, 1].numpy()
        losses[rows] = torch.nn.functional.cross_entropy(logits.double(), y, reduction="none").numpy()
    return Evaluation(data.df.drop(columns=RAILS), le, labels, predictions, ranks, losses)


def check_fit(model: Model, data: Dataset, le: Encoder) -> None:
    for value, kind in (model, Model), (data, Dataset), (le, Encoder):
        if not isinstance(value, kind):
            raise ArgumentError(f"got a {type(value).__name__} in the place of the {kind.__name__}")
    if model.n_classes != len(le):
        raise ArgumentError(
            f"the model has {model.n_classes} classes and the encoder {len(le)}. Use the encoder that it is made for"
        )
    if model.input_samples != data.input_samples:
        raise ArgumentError(
            f"the model takes {model.input_samples:,} samples, and the examples have {data.input_samples:,}"
        )


def outputs_on(model: Model, data: Dataset, batch_size: int | None = None) -> Iterator[tuple[slice, Tensor]]:
    """Yield the rows of each batch and the model's outputs for them, which are finite."""
    size = min(int(batch_size or len(data)), examples_at_once(model))
    parts = (slice(first, min(first + size, len(data))) for first in range(0, len(data), size))
    for rows, outputs in infer(model, ((rows, data.signals(rows)) for rows in parts)):
        if outputs.shape != (count := rows.stop - rows.start, model.n_classes):
            found = tuple(outputs.shape)
            raise ArgumentError(f"the model gave shape {found} for {count} examples of {model.n_classes} classes")
        if not (finite := outputs.isfinite().all(1).numpy()).all():
            raise NonFiniteError("forward", f"the outputs for the example with index {data.df.index[rows][~finite][0]}")
        yield rows, outputs


def check_k(k: int, le: Encoder) -> None:
    check_count("k", k)
    if k > len(le):
        raise ArgumentError(f"k is {k}, and there are only {len(le)} classes")
