"""A task with its step, its learning-rate schedule and its validation. A run and a replay both drive one."""

import contextlib
import dataclasses
import math
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rffm.batch import Batch
from rffm.checkpoint import Checkpoint, open_checkpoint
from rffm.config import Config, TrainConfig
from rffm.data import Batches
from rffm.errors import RffmError
from rffm.objectives import build_task
from rffm.optim import AdamW, StepResult, build_step
from rffm.optim.step import PendingStep
from rffm.pretrain.ranks import Ranks
from rffm_kernels.torch_internals import tree_map_only

FITTED_EXAMPLES, MOST_FITTED_SAMPLES = 256, 1 << 20  # that the linear predictor is fitted to
Losses = dict[str, Callable[[Any], Tensor | None]]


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
        """The learning rate of the step that was read last."""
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


class Validation(NamedTuple):
    """The loss on held-out data, beside what simple predictors score there."""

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
        """Return the validation of the present weights. All ranks call it together."""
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
        """Return this rank's terms, and each loss summed over them."""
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
