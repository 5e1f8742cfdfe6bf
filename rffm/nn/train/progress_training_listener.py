"""Progress as a live bar on a terminal, and as plain lines in a pipe."""

import math
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from rffm.nn.train.printing_training_listener import PrintingTrainingListener

SECONDS_BETWEEN_LINES = 30  # within an epoch, in a pipe


class ProgressTrainingListener(PrintingTrainingListener):
    """Each epoch leaves one line, with both of its losses."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._loss, self._last_line = math.nan, 0.0

    def on_batch_completed(self, examples: int, total: int, epoch: int) -> None:
        if self._bar is None:
            console, columns = Console(), (f"epoch {epoch}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
            self._bar = Progress(*columns, console=console, transient=True, disable=not console.is_interactive)
            self._task, self._last_line = self._bar.add_task("", total=total), time.monotonic()
            self._bar.start()
        self._bar.update(self._task, completed=examples)
        if self._bar.disable and time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            print(f"epoch {epoch}: {examples:,} of {total:,} examples", flush=True)

    def on_epoch_completed(self, mean_loss: float, epoch: int) -> None:
        self._loss = mean_loss

    def on_validation_completed(self, mean_loss: float, epoch: int) -> None:
        self._close()
        print(f"epoch {epoch}: training loss {self._loss:.3f}, validation loss {mean_loss:.3f}", flush=True)

    def on_training_interrupted(self) -> None:
        self._close()

    def _close(self) -> None:
        if self._bar is not None and not self._bar.disable:  # stopping a disabled bar prints an empty line
            self._bar.stop()
        self._bar = None
