"""Supervised objectives, which `finetune` and `train-classifier` run on the same step as pretraining."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rffm import signals
from rffm.batch import LabelledBatch
from rffm.config.schema import ClassifierConfig
from rffm.errors import ArgumentError, listed
from rffm.objectives.pretraining import TaskOutput

if TYPE_CHECKING:
    from rffm.data import Dataset, Encoder


class DownstreamTask(nn.Module):
    """A network from raw windows to outputs, and its loss. A subclass defines `n_outputs`, `targets` and `loss`."""

    bytes_per_token: int | None = None  # kept for backward, where the shapes of the weights do not tell
    # Removes a receiver's DC offset, which augmentation would take for signal: add noise for it, and move it off 0 Hz.
    before_augmentation: Callable[[Tensor], Tensor] = staticmethod(lambda x: x)

    def __init__(self, model: nn.Module, config: ClassifierConfig) -> None:
        super().__init__()
        self.model, self.config = model, config

    @staticmethod
    def n_outputs(le: "Encoder") -> int:
        raise NotImplementedError

    @staticmethod
    def targets(data: "Dataset", le: "Encoder") -> Tensor:
        """Return a target for each row of the data."""
        raise NotImplementedError

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean over the batch."""
        raise NotImplementedError

    def forward(self, batch: LabelledBatch) -> TaskOutput:
        outputs, count = self.model(self.augmented(batch)).float(), batch.seeds.new_full((), len(batch))
        return TaskOutput(self.loss(outputs, batch.targets), count, count, {"outputs": outputs})

    def augmented(self, batch: LabelledBatch) -> Tensor:
        x, size = self.before_augmentation(batch.x)[:, 0], batch.x.shape[-1]
        if self.config.data.roll:
            x = x.take_along_dim((torch.arange(size, device=x.device) + batch.seeds[:, None, None]) % size, -1)
        with torch.autocast(x.device.type, enabled=False):
            return signals.impair(x, batch.seeds, self.config.data.augment, causal=False)[:, None]


class Classification(DownstreamTask):
    @staticmethod
    def n_outputs(le: "Encoder") -> int:
        if len(le) < 2:
            raise ArgumentError(f"a classifier needs two classes or more, and there is only {listed(le.labels)}")
        return len(le)

    @staticmethod
    def targets(data: "Dataset", le: "Encoder") -> Tensor:
        return torch.from_numpy(data.labels(le))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets, label_smoothing=self.config.train.label_smoothing)


DOWNSTREAM_TASKS: dict[str, type[DownstreamTask]] = {"classification": Classification}
