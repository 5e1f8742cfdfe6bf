"""The training loop."""

import contextlib
import signal
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from rffm.checkpoint import checkpoint_path
from rffm.config import Config
from rffm.data import open_data, with_paths
from rffm.display import Display
from rffm.errors import Interrupted, LostRankError, NonFiniteError, RecordingError
from rffm.objectives import Task
from rffm.optim import StepResult
from rffm.pretrain.failure import leave_artifact
from rffm.pretrain.folder import refuse_if_live
from rffm.pretrain.identity import Data, refuse_unlike_ranks
from rffm.pretrain.keeper import Keeper
from rffm.pretrain.meter import Meter
from rffm.pretrain.ranks import Ranks, join_ranks
from rffm.pretrain.signals import Signals
from rffm.pretrain.trainer import Trainer
from rffm.pretrain.validation import Validation, Validator
from rffm.runtime import out_of_memory_named

LESS_MEMORY = "lower train.micro_batch_tokens or data.batch_size, set model.recompute, or take a smaller model"


class Outcome(NamedTuple):
    task: Task
    checkpoint: Path  # the last
    validation: Validation | None  # of the last step
    best: Path | None  # the checkpoint with the lowest validation loss


def pretrain(
    config: Config,
    out: str | Path,
    data: Sequence[str | Path] | str | Path = (),
    quiet: bool = False,
    allow: Collection[str] = (),
) -> Outcome:
    """Train on the files and folders of `data`, or else on generated signals, and keep the run in `out`.

    If `out` holds this run already, go on with it. `allow` names the settings that may differ from that run's.
    """
    config = with_paths(config, [data] if isinstance(data, str | Path) else data)  # so that the run records them
    ranks = join_ranks()
    with contextlib.closing(Signals()) as signals, ranks.failing_together(), out_of_memory_named(LESS_MEMORY):
        run = Run(config, Path(out), ranks, Display(config.train.steps, quiet=quiet or ranks.rank > 0), signals)
        with contextlib.ExitStack() as cleanup:
            run.begin(cleanup, [allow] if isinstance(allow, str) else allow)
            return run.complete()


class Run:
    def __init__(self, config: Config, path: Path, ranks: Ranks, display: Display, signals: Signals) -> None:
        self.train, self.path, self.ranks, self.display, self.signals = config.train, path, ranks, display, signals
        if ranks.rank == 0:
            refuse_if_live(path)
        self.training, self.held_out = open_data([], config)
        self.trainer, self.data = Trainer(config, ranks), Data.of(self.training, self.held_out)
        refuse_unlike_ranks(ranks, self.trainer.step.runtime, self.data)
        self.validator = self.held_out and Validator(self.trainer, self.training, self.held_out)
        self.keeper: Keeper | None = None  # only rank 0 has one

    def begin(self, cleanup: contextlib.ExitStack, allow: Collection[str]) -> None:
        cleanup.enter_context(self.display)
        start = None
        if self.ranks.rank == 0:
            self.keeper, start = Keeper.open(self.path, self.trainer, self.data, allow, self.display, cleanup)
        self.trainer.start_from(start)
        self.display.say(self._describe())
        if done := self.trainer.done:
            verb = "the run is already finished:" if done == self.train.steps else "resuming from"
            self.display.say(f"{verb} {checkpoint_path(self.path, done)}", done)

    def complete(self) -> Outcome:
        try:
            with self.ranks.failing_together(), out_of_memory_named(LESS_MEMORY):
                self._loop()
        except NonFiniteError as error:
            leave_artifact(self.path, error, self.trainer, self.training, self.data)
            raise
        except (Interrupted, RecordingError, LostRankError) as error:  # these come between two updates
            if self.keeper:
                self.keeper.save_now()
            if isinstance(error, Interrupted):
                name = signal.Signals(error.args[0] - 128).name
                self.display.say(f"stopped by {name}; the same command goes on from here", self.trainer.done)
            raise
        validation, best = self.ranks.gather(self.keeper.finish() if self.keeper else (None, None))[0]
        self.display.say(f"finished{f', with {validation}' if validation else ''}", self.train.steps)
        return Outcome(self.trainer.task, checkpoint_path(self.path, self.train.steps), validation, best)

    def _loop(self) -> None:
        trainer, keeper, steps = self.trainer, self.keeper, range(self.trainer.done + 1, self.train.steps + 1)
        if trainer.done and not self.ranks.gather(keeper and keeper.validation())[0]:
            self._validate_if_due()  # the last start may have ended there
        meter = Meter(trainer)
        with contextlib.closing(trainer.batches(self.training, steps)) as batches:
            for batch in batches:
                result = trainer.advance(batch)
                self.signals.defer()  # not sooner: the first step may compile for minutes, and there is nothing to lose
                self._record(result, meter)
                self._validate_if_due()
                if keeper:
                    keeper.save_if_due()
                self.signals.check()

    def _record(self, result: StepResult, meter: Meter) -> None:
        number = self.trainer.done
        logs = number in (1, self.train.steps) or number % self.train.log_every == 0
        row = {"step": number, **result._asdict(), "learning_rate": self.trainer.learning_rate, "time": time.time()}
        try:
            if rates := meter.count(lap=logs):
                row |= {name: float(f"{rate:.4g}") for name, rate in rates._asdict().items()}
        finally:  # if a rank is lost just here, the step is saved, and so needs its row
            if logs and self.keeper:
                self.keeper.metrics.log(row)
        self.display.show(
            number, f"loss {result.loss:.4f}  {meter.overall or ''}", always=number in (1, self.train.steps)
        )

    def _validate_if_due(self) -> None:
        number = self.trainer.done
        if not self.validator or (number < self.train.steps and number % self.train.validate_every):
            return
        try:
            validation = self.validator()
        except Exception:
            if self.keeper:  # validation changes no weight
                self.keeper.save_now()
            raise
        if self.keeper:
            windows = self.data.validation_set(self.trainer.config)
            self.keeper.metrics.log({"step": number, **validation._asdict(), "validation_set": windows})
        if number < self.train.steps:
            self.display.say(str(validation), number)

    def _describe(self) -> str:
        parameters = sum(parameter.numel() for parameter in self.trainer.task.parameters())
        lines = {
            "model": f"{self.trainer.config.model.name}, {parameters:,} parameters",
            **self.trainer.step.runtime.describe(),
            **({"ranks": self.ranks.size} if self.ranks.size > 1 else {}),
            "training": self.training.source,
            "validation": self.held_out.source if self.held_out else "none: the share is 0, or the data is too short",
        }
        return "\n".join(f"{name:<11} {text}" for name, text in lines.items())
