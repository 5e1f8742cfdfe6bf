"""The loss on held-out data."""

import math
from typing import NamedTuple

import torch

from rffm.data import Batches
from rffm.errors import NonFiniteError
from rffm.objectives import Task
from rffm.optim import Step


class Validation(NamedTuple):
    validation_loss: float
    zero_predictor_loss: float | None

    def __str__(self) -> str:
        floor = "" if self.zero_predictor_loss is None else f" (zero predictor {self.zero_predictor_loss:.4f})"
        return f"validation loss {self.validation_loss:.4f}{floor}"


@torch.no_grad()
def validate(task: Task, step: Step, batches: Batches, count: int) -> Validation:
    """The mean over all terms of the first `count` batches, which are the same ones every time."""
    losses, floors, terms = [], [], []
    task.eval()
    for whole in batches.over(range(count), step.runtime.device):
        for batch in whole.split(step.micro_batch_tokens):
            with step.runtime.autocast():
                output = task(batch)
            losses.append(output.loss)
            terms.append(output.terms)
            if (floor := task.zero_predictor_loss(batch)) is not None:
                floors.append(floor)
    task.train()
    weights = torch.stack(terms).double() / sum(terms)
    loss = float(torch.stack(losses).double() @ weights)
    if not math.isfinite(loss):
        raise NonFiniteError("forward", "the validation loss")
    return Validation(loss, float(torch.stack(floors).double() @ weights) if floors else None)
