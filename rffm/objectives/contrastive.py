"""A contrastive objective beside next-patch prediction: two views of one transmission should have one embedding."""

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
from rffm.objectives.base import Task, TaskOutput
from rffm.objectives.next_patch import NextPatchPredictionTask

EXCLUDED = -1e9  # a logit. Minus infinity would give NaN in a row that has no other


class Options(Section):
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
        self.options, self.group_rows = validate_as(Options, config.objective.options), config.group_rows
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
