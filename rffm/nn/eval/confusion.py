"""Which classes a model takes for which."""

import numpy as np

from rffm.data.dataset import Dataset, Mask
from rffm.data.encoder import Encoder
from rffm.nn.eval.evaluation import evaluate
from rffm.nn.model import Model


def compute_confusion(
    model: Model, data: Dataset, le: Encoder, batch_size: int = 512, mask: Mask | None = None
) -> np.ndarray:
    """Rows are true classes and columns predicted ones. A row sums to 1, or to 0 if its class has no examples."""
    return evaluate(model, data, le, batch_size, mask).confusion
