"""The training loop, and pretraining on it."""

import contextlib
import signal
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rffm.checkpoint import checkpoint_path, locate
from rffm.config import Config
from rffm.data import open_data, with_paths
from rffm.display import Display
from rffm.errors import (
    ConfigError,
    Interrupted,
    LostRankError,
    NonFiniteError,
    RecordingError,
    RffmError,
    out_of_memory_named,
)
from rffm.files import locked
from rffm.objectives import Task
from rffm.pretrain.checkpoints import CheckpointManager, saves_at
from rffm.pretrain.failure import leave_artifact
from rffm.pretrain.folder import history, refuse_if_live, take_over
from rffm.pretrain.identity import Data, refuse_unlike_ranks
from rffm.pretrain.metrics import Meter, Metrics, wants_tensorboard
from rffm.pretrain.ranks import join_ranks
from rffm.pretrain.trainer import Source, Trainer, Validation, Validator

LESS_MEMORY = "lower train.micro_batch_tokens or data.batch_size, set model.recompute, or take a smaller model"
NO_VALIDATION = "none: data.validation_share is 0, or there is too little data to hold any out"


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
    start_from: str | Path | None = None,
) -> Outcome:
    """Train on the files and folders of `data`, or else on generated signals, and keep the run in `out`.

    If `out` holds this run already, resume it. `allow` names the settings that may differ from that run's.
    A new run takes its first weights from `start_from`, another run or checkpoint, if that is given.
    """
    config = with_paths(config, [data] if isinstance(data, str | Path) else data)  # so that the run records them
    ranks, path = join_ranks(), Path(out)
    with ranks.failing_together(), out_of_memory_named(LESS_MEMORY):
        config = _with_parent(config, start_from or config.train.start_from, path)
        if ranks.rank == 0:
            refuse_if_live(path)
        own, earlier = ranks.gather(history(path, config) if ranks.rank == 0 else ({}, None))[0]
        training, held_out = open_data([], config.with_data(**own))
        trainer, identity = Trainer(training.config, ranks), Data.of(training, held_out, earlier)
        held_out = identity.unseen(held_out)
        header = {
            "model": f"{config.model.name}, {sum(x.numel() for x in trainer.task.parameters()):,} parameters",
            "training": training.source,
            "validation": held_out.source if held_out else NO_VALIDATION,
        }
        header |= {"from": config.train.start_from} if config.train.start_from else {}
        validator = Validator(trainer, training, held_out) if held_out else None
        run = Run(trainer, training, identity, path, quiet, validator)
        try:
            validation, best = run.complete(header, [allow] if isinstance(allow, str) else allow)
        except NonFiniteError as error:
            leave_artifact(path, error, trainer, training, identity)
            raise
    return Outcome(trainer.task, checkpoint_path(path, config.train.steps), validation, best)


def _with_parent(config: Config, parent: str | Path | None, out: Path) -> Config:
    """Return the settings with `train.start_from`: an absolute path, or the name of weights that come with rffm."""
    if parent is None:
        return config
    if Path(parent).resolve().is_relative_to(out.resolve()):
        raise ConfigError(f"train.start_from: {parent} is within the new run's folder. Choose another --out")
    name = str(parent if locate(parent) != Path(parent) else Path(parent).resolve())
    return config.model_copy(update={"train": config.train.model_copy(update={"start_from": name})})


class Run:
    """Trains up to `train.steps`. With a folder it logs there, saves on a signal, and resumes from what it finds."""

    def __init__(
        self,
        trainer: Trainer,
        training: Source,
        data: Data,
        path: Path | None,
        quiet: bool,
        validator: Validator | None = None,
        advice: str = LESS_MEMORY,
    ) -> None:
        self.trainer, self.training, self.data, self.path, self.validator = trainer, training, data, path, validator
        self.train, self.ranks, self.advice = trainer.config.train, trainer.ranks, advice
        self.display, self.signals = Display(self.train.steps, quiet=quiet or self.ranks.rank > 0), Signals()
        self.checkpoints: CheckpointManager | None = None  # only rank 0 has one

    def complete(
        self, header: Mapping[str, object], allow: Collection[str] = ()
    ) -> tuple[Validation | None, Path | None]:
        """Print the header and train. Return the last validation and the best checkpoint, where there are any."""
        with contextlib.closing(self.signals), self.display, contextlib.ExitStack() as cleanup:
            self._start(header, allow, cleanup)
            try:
                with self.ranks.failing_together(), out_of_memory_named(self.advice):
                    self._loop()
            except (Exception, Interrupted) as error:
                self._read(self.trainer.submitted, None)  # if a queued step has failed, that came first
                between_updates = isinstance(error, Interrupted | RecordingError | LostRankError)
                if self.checkpoints and between_updates:
                    self.checkpoints.save_now()
                if isinstance(error, Interrupted):
                    name = signal.Signals(error.args[0] - 128).name
                    self.display.say(f"stopped by {name}; the same command goes on from here", self.trainer.done)
                raise
            validation, best = self.ranks.gather(self.checkpoints.finish() if self.checkpoints else (None, None))[0]
            self.display.say(f"finished{f', with {validation}' if validation else ''}", self.train.steps)
            return validation, best

    def announce(self, header: Mapping[str, object]) -> None:
        ranks = {"ranks": self.ranks.size} if self.ranks.size > 1 else {}
        lines = {**header, **self.trainer.step.runtime.describe(), **ranks}
        self.display.say("\n".join(f"{name:<11} {text}" for name, text in lines.items()))

    def _start(self, header: Mapping[str, object], allow: Collection[str], cleanup: contextlib.ExitStack) -> None:
        trainer, start = self.trainer, None
        refuse_unlike_ranks(self.ranks, trainer.step.runtime, self.data)
        if self.path and self.ranks.rank == 0:
            tensorboard = wants_tensorboard(self.train)
            cleanup.enter_context(locked(self.path))
            try:
                start = take_over(self.path, trainer.config, self.data, allow)
                metrics = Metrics(self.path, start.step if start else 0, tensorboard)
            except OSError as error:
                raise RffmError(f"{self.path} cannot be the run's folder: {error}") from error
            self.checkpoints = CheckpointManager(self.path, trainer, self.data, metrics, self.display)
            cleanup.callback(self.checkpoints.close)
        trainer.start_from(start)
        self.announce(header)
        if self.path and (done := trainer.done):
            verb = "the run is already finished:" if done == self.train.steps else "resuming from"
            self.display.say(f"{verb} {checkpoint_path(self.path, done)}", done)

    def _loop(self) -> None:
        """Step n + 1 is queued before step n is read, unless validation or a checkpoint needs the weights of n."""
        trainer, checkpoints = self.trainer, self.checkpoints
        if trainer.done and not self.ranks.gather(checkpoints and checkpoints.validation())[0]:
            self._validate_if_due()  # the last start may have ended there
        meter, steps = Meter(trainer), range(trainer.done + 1, self.train.steps + 1)
        with contextlib.closing(trainer.batches(self.training, steps)) as batches:
            for number, batch in zip(steps, batches, strict=True):
                trainer.submit(batch)
                if self.path:
                    self.signals.defer()  # not sooner: the first step may compile for minutes, with nothing to lose
                if self._validates_at(number) or saves_at(number, self.train):
                    self._read(number, meter)
                    self._validate_if_due()
                    if checkpoints:
                        checkpoints.save_if_due()
                else:
                    self._read(number - 1, meter)
                if checkpoints:
                    checkpoints.check()
                self.signals.check()

    def _read(self, last: int, meter: Meter | None) -> None:
        """Wait for the steps up to `last`, and log them. Without a meter, it needs no other rank."""
        while (number := self.trainer.done + 1) <= last:
            try:
                row: dict[str, Any] = {"step": number, **self.trainer.collect()._asdict()}
            except NonFiniteError as error:
                error.detail = f" at step {number}"
                raise
            row |= {"learning_rate": self.trainer.learning_rate, "time": time.time()}
            logs = number in (1, self.train.steps) or number % self.train.log_every == 0
            try:
                row |= meter.count(lap=logs) if meter else {}
            finally:  # if a rank is lost just here, the step is saved, and so needs its row
                if logs and self.checkpoints:
                    self.checkpoints.metrics.log(row)
            self.display.show(number, f"loss {row['loss']:.4f}  {meter or ''}", always=number in (1, self.train.steps))

    def _validates_at(self, number: int) -> bool:
        return bool(self.validator) and (number == self.train.steps or number % self.train.validate_every == 0)

    def _validate_if_due(self) -> None:
        if not (self.validator and self._validates_at(number := self.trainer.done)):
            return
        try:
            validation = self.validator()
        except Exception:
            if self.checkpoints:  # validation changes no weight
                self.checkpoints.save_now()
            raise
        if self.checkpoints:
            windows = self.data.validation_set(self.trainer.config)
            self.checkpoints.metrics.log({"step": number, **validation._asdict(), "validation_set": windows})
        if number < self.train.steps:
            self.display.say(str(validation), number)


class Signals:
    """SIGTERM, Ctrl-C and a closed terminal's SIGHUP, deferred until the run can save."""

    def __init__(self) -> None:
        self._received: int | None = None
        self._handlers: dict[int, Any] = {}

    def defer(self) -> None:
        """From now on only note them, however many come. Python gives signals to its main thread alone."""
        if not self._handlers and threading.current_thread() is threading.main_thread():
            hangup = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL else []  # not under nohup
            self._handlers = {x: signal.signal(x, self._note) for x in (signal.SIGINT, signal.SIGTERM, *hangup)}

    def check(self) -> None:
        if self._received:
            raise Interrupted(128 + self._received)

    def close(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: object) -> None:
        self._received = self._received or number
