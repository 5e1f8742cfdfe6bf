"""A task, its step and the learning-rate schedule. A run and a replay both drive one."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rffm.batch import Batch
from rffm.checkpoint import Checkpoint, open_checkpoint
from rffm.config import Config, TrainConfig
from rffm.objectives import build_task
from rffm.optim import AdamW, StepResult, build_step
from rffm.optim.step import PendingStep
from rffm.pretrain.ranks import Ranks
from rffm_kernels.torch_internals import tree_map_only


class Source(Protocol):
    def over(self, steps: range, device: torch.device, examples: slice) -> Generator[Batch, None, None]:
        """Yield those examples of each step's batch. A batch depends only on the seed and the step."""


class Trainer:
    """`submit` queues a step and `collect` reads the oldest, so that the host can run ahead of the device."""

    def __init__(self, config: Config, ranks: Ranks, build: Callable[[Config], Any] = build_task) -> None:
        ranks.take_gpu(config)
        self.config, self.ranks, self.task = config, ranks, build(config)
        self.step = build_step(self.task, config, ranks if ranks.size > 1 else None)
        self.device = self.step.runtime.device
        self.examples = ranks.share_of(config.data.batch_size, config.objective.group or 1)
        self.done = 0  # the steps whose results have been read
        self.batch: Batch | None = None  # this rank's part of the step that was read last, or that failed
        self._queue: deque[tuple[Batch | None, PendingStep]] = deque()
        self._peak_rates = [group["lr"] for group in self.step.optimizer.param_groups]

    @property
    def submitted(self) -> int:
        return self.done + len(self._queue)

    @property
    def learning_rate(self) -> float:
        """That of the step that was read last."""
        return float(self._peak_rates[0]) * learning_rate_factor(self.done, self.config.train)

    def batches(self, source: Source, steps: range) -> Generator[Any, None, None]:
        """Yield this rank's part of each step's batch, or None if it has no example."""
        if self.examples.start == self.examples.stop:
            return (None for _ in steps)
        return source.over(steps, self.device, self.examples)

    def submit(self, batch: Batch | None) -> None:
        number = self.submitted + 1
        for group, peak in zip(self.step.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * learning_rate_factor(number, self.config.train)
        with self.seeded(number):
            self._queue.append((batch, self.step.submit(batch, self._queue[-1][1] if self._queue else None)))

    def collect(self) -> StepResult:
        """Wait for the oldest queued step. If it failed, the later ones have updated nothing, and are dropped."""
        self.batch, pending = self._queue.popleft()
        try:
            result = pending.result()
        except BaseException:
            self._queue.clear()
            raise
        self.done += 1
        return result

    def advance(self, batch: Batch | None) -> StepResult:
        self.submit(batch)
        return self.collect()

    @contextlib.contextmanager
    def seeded(self, number: int) -> Iterator[None]:
        """Seed torch for one step, so that dropout resumes without a stored state, and restore the caller's after."""
        seed = int(np.random.SeedSequence([self.config.seed, number, self.ranks.rank]).generate_state(1)[0])
        gpus = [self.device.index] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus):
            for generator in torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus):
                generator.manual_seed(seed)
            yield

    def snapshot(self, **more: Any) -> Checkpoint:
        return Checkpoint.of(self.done, self.task, self.step.optimizer, self.config, **more)

    def start_from(self, checkpoint: Checkpoint | None) -> None:
        """Load rank 0's checkpoint, or else its initial weights: other processors may have drawn other bits."""
        if checkpoint is None and self.ranks.rank == 0 and (parent := self.config.train.start_from):
            open_checkpoint(parent).hand_down(self.task, self.config)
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


def last_before_decay(train: TrainConfig) -> int:
    """Return the step up to which a run is the same as any longer one."""
    return train.steps - round(train.decay_share * train.steps)


def learning_rate_factor(step: int, train: TrainConfig) -> float:
    """A linear warm-up, a constant, then a linear decay. Steps count from 1, and none has a factor of zero."""
    decay_steps = train.steps - last_before_decay(train)
    return min(step / max(1, train.warmup_steps), 1.0, (train.steps - step + 1) / (decay_steps + 1))


def same_decay_until(step: int, one: TrainConfig, other: TrainConfig) -> bool:
    starts = last_before_decay(one), last_before_decay(other)
    return step <= min(starts) or (one.steps, starts[0]) == (other.steps, starts[1])
