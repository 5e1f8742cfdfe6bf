"""The loss on held-out data, beside what simple predictors score there."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rffm.batch import PatchBatch
from rffm.data import Batches
from rffm.errors import RffmError
from rffm.pretrain.trainer import Trainer

FITTED_EXAMPLES, MOST_FITTED_SAMPLES = 256, 1 << 20
Losses = dict[str, Callable[[PatchBatch], Tensor | None]]


class Validation(NamedTuple):
    validation_loss: float
    zero_predictor_loss: float | None = None
    linear_predictor_loss: float | None = None

    def __str__(self) -> str:
        baselines = {"zero": self.zero_predictor_loss, "linear": self.linear_predictor_loss}
        known = ", ".join(f"{name} predictor {loss:.4f}" for name, loss in baselines.items() if loss is not None)
        return f"validation loss {self.validation_loss:.4f}" + (known and f" ({known})")


class Validator:
    """Takes the mean over all terms of the first few batches, which are the same ones every time."""

    def __init__(self, trainer: Trainer, training: Batches, held_out: Batches) -> None:
        self._trainer, self._training, self._held_out = trainer, training, held_out
        self._first: Validation | None = None  # its baselines stand for all later ones

    @torch.no_grad()
    def __call__(self) -> Validation:
        """All ranks call it together."""
        trainer, totals = self._trainer, defaultdict[str, float](float)
        trainer.task.eval()
        try:
            with trainer.seeded(0):
                own = self._sums({} if self._first else self._baselines())
        finally:
            trainer.task.train()
        for sums in trainer.ranks.gather(own):
            for name, value in sums.items():
                totals[name] += value
        if not (terms := totals.pop("terms")) or not math.isfinite(totals["validation_loss"]):
            raise RffmError(f"validation at step {trainer.done} found {'NaN or infinity' if terms else 'no target'}")
        means = {name: total / terms for name, total in totals.items()}
        self._first = self._first or Validation(**means)
        return self._first._replace(**means)

    def _baselines(self) -> Losses:
        task, config = self._trainer.task, self._training.config
        examples = min(FITTED_EXAMPLES, max(1, MOST_FITTED_SAMPLES // self._training.source.size))
        config = config.with_data(batch_size=examples)
        sample = dataclasses.replace(self._training, config=config).at(0, self._trainer.device)  # no step trains on it
        linear = task.fit_linear_predictor(sample)
        return {"zero_predictor_loss": task.zero_predictor_loss, "linear_predictor_loss": linear or (lambda _: None)}

    def _sums(self, baselines: Losses) -> dict[str, float]:
        """This rank's terms, and each loss summed over them."""
        trainer, step = self._trainer, self._trainer.step
        sums: dict[str, Tensor | float] = defaultdict(float)
        for full in trainer.batches(self._held_out, range(trainer.config.train.validation_batches)):
            for batch in step.micro_batches(full):
                with step.runtime.autocast():
                    output = trainer.task(batch)
                sums["terms"] += output.terms
                losses = {name: baseline(batch) for name, baseline in baselines.items()}
                for name, loss in (losses | {"validation_loss": output.loss}).items():
                    if loss is not None:
                        sums[name] += loss.double() * output.terms
        return {name: float(total) for name, total in sums.items()}
