"""A task, its step and the schedule, between two steps. A run and a replay both drive one."""

from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rffm.batch import PatchBatch
from rffm.checkpoint import Checkpoint
from rffm.config import Config
from rffm.data import Batches
from rffm.objectives import build_task
from rffm.optim import AdamW, StepResult, build_step
from rffm.pretrain.ranks import Ranks
from rffm.pretrain.schedule import learning_rate_factor


class Trainer:
    def __init__(self, config: Config, ranks: Ranks) -> None:
        ranks.take_gpu(config)
        self.config, self.ranks, self.task = config, ranks, build_task(config)
        self.step = build_step(self.task, config, ranks if ranks.size > 1 else None)
        self.device, self.examples = self.step.runtime.device, ranks.share_of(config.data.batch_size)
        self.done = 0  # steps
        self.batch: PatchBatch | None = None  # this rank's part of the last one that was tried
        self._peak_rates = [group["lr"] for group in self.step.optimizer.param_groups]

    @property
    def learning_rate(self) -> float:
        return float(self.step.optimizer.param_groups[0]["lr"])

    def batches(self, source: Batches, steps: range) -> Generator[PatchBatch | None, None, None]:
        """This rank's part of each step's batch."""
        if self.examples.start == self.examples.stop:
            return (None for _ in steps)
        return source.over(steps, self.device, self.examples)

    def advance(self, batch: PatchBatch | None) -> StepResult:
        number, self.batch = self.done + 1, batch
        for group, peak in zip(self.step.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * learning_rate_factor(number, self.config.train)
        self.seed(number)
        result = self.step(batch)
        self.done = number
        return result

    def seed(self, number: int) -> None:
        """For models that draw, as dropout does. With a seed for each step, a checkpoint needs no generator's state."""
        seed = int(np.random.SeedSequence([self.config.seed, number, self.ranks.rank]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)

    def snapshot(self, **more: Any) -> Checkpoint:
        return Checkpoint.of(self.done, self.task, self.step.optimizer, self.config, **more)

    def start_from(self, checkpoint: Checkpoint | None) -> None:
        """Rank 0's checkpoint, or else its fresh weights: other processors may have drawn other bits."""
        if self.ranks.size > 1:
            checkpoint = self.ranks.from_first((checkpoint or self.snapshot()) if self.ranks.rank == 0 else None)
        if checkpoint is None:
            return
        checkpoint.load_weights(self.task)
        if checkpoint.step:
            state, optimizer = checkpoint.optimizer_state(), self.step.optimizer
            if checkpoint.config.optimizer != self.config.optimizer:
                state["param_groups"] = optimizer.state_dict()["param_groups"]
            # Ours copies into its buffers. Another would go on using the file's memory.
            optimizer.load_state_dict(state if type(optimizer) is AdamW else tree_map_only(Tensor, Tensor.clone, state))
        self.done = checkpoint.step
