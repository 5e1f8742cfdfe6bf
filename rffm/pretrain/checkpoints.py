"""Rank 0's part of a run: it holds the folder, and writes checkpoints there while the steps go on."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from rffm.checkpoint import Checkpoint, checkpoint_path, checkpoints, read_stored, step_of, write_stored
from rffm.config import TrainConfig
from rffm.display import Display
from rffm.errors import DamagedError, RffmError
from rffm.files import sync
from rffm.pretrain.folder import set_aside
from rffm.pretrain.identity import Data
from rffm.pretrain.metrics import Metrics
from rffm.pretrain.trainer import Trainer, Validation, last_before_decay
from rffm_kernels.arena import trim_heap


def saves_at(step: int, train: TrainConfig) -> bool:
    """Whether the schedule has a checkpoint at this step. A best validation adds one."""
    return step % train.checkpoint_every == 0 or step in (last_before_decay(train), train.steps)


class CheckpointManager:
    """Keeps the last few checkpoints, the best, and the one before the decay. One is written at a time."""

    def __init__(self, run: Path, trainer: Trainer, data: Data, metrics: Metrics, display: Display) -> None:
        self.run, self.trainer, self.data, self.metrics, self.display = run, trainer, data, metrics, display
        self.train, self._thread = trainer.config.train, ThreadPoolExecutor(1)
        self._steps = set(map(step_of, checkpoints(run)))  # with one that may still be on its way
        self._inherited = set(self._steps)
        self._writing: Future[None] | None = None

    def validation(self) -> Validation | None:
        """Return the validation of the step just done, if it has one on the present held-out windows."""
        row = self.metrics.validations.get(self.trainer.done, {})
        if row.get("validation_set") != self.data.validation_set(self.trainer.config):
            return None
        return Validation(*(row.get(name) for name in Validation._fields))  # type: ignore[arg-type]

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._writing and self._writing.done():
            self._wait()

    def save_if_due(self) -> None:
        step = self.trainer.done
        best = self._best(step).values() if step in self.metrics.validations else []
        if saves_at(step, self.train) or step in best:
            self._save()

    def save_now(self) -> None:
        if self.trainer.done and self.trainer.done not in self._steps:
            self._save()
        self._wait()

    def finish(self) -> tuple[Validation | None, Path | None]:
        """Wait for the last write, and return the last validation and the best checkpoint."""
        self._wait()
        if (best := self._best().get(self.data.validation_set(self.trainer.config))) is None:
            return None, None
        path, loss = checkpoint_path(self.run, best), self.metrics.validations[best]["validation_loss"]
        if best != self.train.steps:
            self.display.say(f"has the best validation loss, {loss:.4f}: {path}", best)
        return self.validation(), path

    def close(self) -> None:
        self._thread.shutdown()
        self.metrics.close()
        self._wait()

    def _best(self, *candidates: int) -> dict[int | None, int]:
        """Return the best step on each validation set. The losses on two sets do not compare."""
        rows = self.metrics.validations
        steps = sorted(rows.keys() & {*self._steps, *candidates}, key=lambda x: (rows[x]["validation_loss"], x))
        return {rows[step].get("validation_set"): step for step in reversed(steps)}

    def _save(self) -> None:
        self._wait()  # first, so that there is never a second copy in memory
        checkpoint = self.trainer.snapshot(data=self.data.digest)
        self._steps.add(checkpoint.step)
        kept = {
            *sorted(self._steps)[-self.train.keep_checkpoints :],
            *self._best().values(),
            last_before_decay(self.train),
        }
        self._steps, old = self._steps & kept, self._steps - kept
        self._writing = self._thread.submit(self._write, checkpoint, old)

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, checkpoint: Checkpoint, old: set[int]) -> None:
        path = checkpoint_path(self.run, checkpoint.step)
        try:
            sync(self.metrics.path)  # no checkpoint is ahead of its rows, even after a power cut
            write_stored(path, checkpoint.tensors, checkpoint.header)
            checkpoint.tensors.clear()
            trim_heap()  # or the copy's pages stay with the process
            self.display.say(f"saved {path}", checkpoint.step)
            for other in checkpoints(self.run):
                if step_of(other) in old:
                    self._remove(other)
        except OSError as error:
            raise RffmError(f"while saving {path}: {error}") from error

    def _remove(self, path: Path) -> None:
        try:
            if step_of(path) in self._inherited:  # if the disk damages files, that should be seen
                read_stored(path)
            path.unlink()
        except DamagedError as error:
            set_aside(path, error)
