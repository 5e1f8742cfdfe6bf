"""Next-patch prediction."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from rffm.batch import PatchBatch
from rffm.config import Config
from rffm.models import CausalPatchModel
from rffm.objectives.base import Task, TaskOutput
from rffm.objectives.linear import fit_predictor
from rffm_kernels import patch_mse


class NextPatchPredictionTask(Task):
    """The state at patch i predicts patch i + 1, normalized over its valid elements."""

    def __init__(self, model: CausalPatchModel, config: Config) -> None:
        super().__init__(model)
        config.objective.refuse("objective", "options")
        self.backend = config.backend
        inner = max(1, model.width // 2)
        self.head = nn.Sequential(nn.Linear(model.width, inner), nn.GELU(), nn.Linear(inner, 2 * model.patch_size))

    def forward(self, batch: PatchBatch) -> TaskOutput:
        hidden_states, prefix_length, _ = self.model(batch)
        predictions = self.head(hidden_states[:, prefix_length:-1])
        targets, counted = self.targets(batch)
        return TaskOutput(
            loss=patch_mse(predictions, targets, counted, backend=self.backend),
            target_patches=counted.any(-1).count_nonzero(),
            terms=counted.count_nonzero(),
            outputs={"hidden_states": hidden_states, "predictions": predictions},
        )

    def zero_predictor_loss(self, batch: PatchBatch) -> Tensor:
        targets, counted = self.targets(batch)
        return patch_mse(torch.zeros_like(targets), targets, counted, backend=self.backend)

    def fit_linear_predictor(self, training: PatchBatch) -> Callable[[PatchBatch], Tensor]:
        predict = fit_predictor(training, *self.targets(training))
        return lambda batch: patch_mse(predict(batch), *self.targets(batch), backend=self.backend)

    @staticmethod
    def targets(batch: PatchBatch) -> tuple[Tensor, Tensor]:
        """Patches 1 to N-1, and the elements of them that count: the valid ones that follow a valid patch."""
        return batch.patches[:, 1:], batch.element_mask[:, 1:] & batch.patch_mask[:, :-1, None]
