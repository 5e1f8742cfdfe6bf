"""The contract between an objective and the step."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from rffm.batch import PatchBatch
from rffm.models import CausalPatchModel


class TaskOutput(NamedTuple):
    loss: Tensor  # a mean, and zero where there is nothing to average
    target_patches: Tensor
    terms: Tensor  # how many terms the loss averages: its weight beside other batches' losses
    outputs: dict[str, Tensor]  # the step checks that these are finite


class Task(nn.Module):
    """A model, and whatever its objective learns beside it."""

    def __init__(self, model: CausalPatchModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: PatchBatch) -> TaskOutput:
        raise NotImplementedError

    def zero_predictor_loss(self, batch: PatchBatch) -> Tensor | None:
        """The loss of always predicting zero, where that has a meaning."""
        return None

    def fit_linear_predictor(self, training: PatchBatch) -> Callable[[PatchBatch], Tensor] | None:
        """What gives a linear predictor's loss on another batch, where that has a meaning."""
        return None
