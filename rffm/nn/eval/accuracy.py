"""Accuracy, as a fraction from 0 to 1. Each call runs the model: `evaluate` gives them all from one pass."""

from typing import Any

from rffm.data.columns import column_of
from rffm.data.dataset import Dataset, Mask
from rffm.data.encoder import Encoder
from rffm.nn.eval.evaluation import check_k, evaluate
from rffm.nn.model import Model


def compute_accuracy(
    model: Model, data: Dataset, le: Encoder, batch_size: int = 512, mask: Mask | None = None
) -> float:
    return evaluate(model, data, le, batch_size, mask).accuracy


def compute_topk_accuracy(
    model: Model, data: Dataset, le: Encoder, k: int, batch_size: int = 512, mask: Mask | None = None
) -> float:
    """Return the fraction of examples whose class is among the `k` largest outputs."""
    check_k(k, le)  # before the long part
    return evaluate(model, data, le, batch_size, mask).top_k(k)


def compute_accuracy_on_cross_sections(
    model: Model, data: Dataset, le: Encoder, column: str, batch_size: int = 512, mask: Mask | None = None
) -> tuple[list[float], list[Any]]:
    """Return the accuracy for each value in the column, and those values, in the order of their first rows."""
    column_of(data.df, column)  # before the long part
    table = evaluate(model, data, le, batch_size, mask).by(column, sort=False)
    return table["accuracy"].tolist(), table.index.tolist()
