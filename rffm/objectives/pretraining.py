"""The contract between an objective and the step, and the objectives of pretraining: next patch, and contrastive."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rffm.batch import PREFIX_LENGTH, PatchBatch
from rffm.config import Config, ObjectiveConfig
from rffm.config.loading import validate_as
from rffm.config.schema import Positive, Section
from rffm.errors import ConfigError, RffmError
from rffm.models import CausalPatchModel
from rffm.models.base import pooled
from rffm.objectives.linear import fit_predictor
from rffm_kernels import patch_mse

EXCLUDED = -1e9  # a logit. Minus infinity would give NaN in a row that has no other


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
        """Return the loss of always predicting zero, where that has a meaning."""
        return None

    def fit_linear_predictor(self, training: PatchBatch) -> Callable[[PatchBatch], Tensor] | None:
        """Fit a linear predictor, and return a function that gives its loss on a batch, where that has a meaning."""
        return None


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
        """Return patches 1 to N-1, and the elements of them that count: the valid ones that follow a valid patch."""
        return batch.patches[:, 1:], batch.element_mask[:, 1:] & batch.patch_mask[:, :-1, None]


class ContrastiveOptions(Section):
    temperature: Positive = 0.2
    weight: Positive = 1.0  # of InfoNCE, where the next-patch loss has 1


class ContrastiveTask(NextPatchPredictionTask):
    """Rows 2i and 2i + 1 of a batch are two views of example i, and the loss adds InfoNCE on their embeddings.

    A view's negatives are both views of the other examples in its group: `objective.group` consecutive examples.
    Ranks and micro-batches take whole groups, so they change neither the loss nor its gradient.
    """

    def __init__(self, model: CausalPatchModel, config: Config) -> None:
        super().__init__(model, config.model_copy(update={"objective": ObjectiveConfig()}))
        if not config.objective.group:
            raise ConfigError("objective.group: contrastive needs it, and data.augment. Start from mini-contrastive")
        self.options, self.group_rows = validate_as(ContrastiveOptions, config.objective.options), config.group_rows
        width = 2 * model.width
        self.projector = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, model.width))

    def forward(self, batch: PatchBatch) -> TaskOutput:
        if len(batch) % 2:
            raise RffmError(f"the contrastive objective takes two rows for each example, not {len(batch)} in all")
        output = super().forward(batch)
        embeddings = pooled(output.outputs["hidden_states"][:, PREFIX_LENGTH:].float(), batch.patch_mask)
        # A view counts as much as its targets do, so that both losses are means over the same terms.
        weights = self.targets(batch)[1].sum((1, 2))
        with torch.autocast(embeddings.device.type, enabled=False):
            losses = info_nce(self.projector(embeddings), weights > 0, self.group_rows, self.options.temperature)
        contrast = (losses * weights).sum() / output.terms.clamp_min(1)
        return output._replace(loss=output.loss + self.options.weight * contrast)

    # They predict patches, so their losses do not compare with this one.
    zero_predictor_loss, fit_linear_predictor = Task.zero_predictor_loss, Task.fit_linear_predictor  # type: ignore[assignment]


def info_nce(embeddings: Tensor, valid: Tensor, group_rows: int, temperature: float) -> Tensor:
    """Return each row's loss in picking its twin from the valid rows of its group, and 0 where either is invalid."""
    unit, row = F.normalize(embeddings, dim=1), torch.arange(len(embeddings), device=embeddings.device)
    candidates = (row[:, None] // group_rows == row // group_rows) & (row[:, None] != row) & valid
    logits = torch.where(candidates, unit @ unit.T / temperature, EXCLUDED)
    return torch.where(valid & valid[row ^ 1], F.cross_entropy(logits, row ^ 1, reduction="none"), 0)
