"""The progress of any long job: a live bar on a terminal, and plain lines in a pipe."""

import contextlib
import os
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import IO

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def dropped_if_broken(stream: IO[str]) -> Iterator[None]:
    """If a write finds the pipe closed or the log's disk full, drop it and all later output to that stream."""
    try:
        yield
    except (OSError, SystemExit):  # rich exits on a broken pipe
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


class Display(Progress):
    """A context manager that counts up to `total` of `unit`. A job outlives its output, so it never raises."""

    def __init__(self, total: int, unit: str = "step", quiet: bool = False, stderr: bool = False) -> None:
        console = Console(quiet=quiet, stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
        columns = unit, BarColumn(50), MofNCompleteColumn(), TimeRemainingColumn()
        hidden = quiet or not console.is_interactive
        super().__init__(*columns, console=console, transient=True, disable=hidden, refresh_per_second=2)
        self._total, self._unit, self._bar = total, unit, self.add_task("", total=total)
        self._last_line = time.monotonic()

    def get_renderables(self) -> Iterator[RenderableType]:
        yield self.make_tasks_table(self.tasks)
        yield from (task.description for task in self.tasks if task.description)  # its own line, to fit 80 columns

    def stop(self) -> None:
        if not self.disable:  # stopping a disabled bar prints an empty line
            with dropped_if_broken(self.console.file):
                super().stop()

    def say(self, text: str, done: int | None = None) -> None:
        """Print a line that stays."""
        with dropped_if_broken(self.console.file):
            self.console.print(text if done is None else f"{self._unit} {done}/{self._total}  {text}".rstrip())

    def show(self, done: int, text: str = "", always: bool = False) -> None:
        """Move the bar. A pipe gets a line now and then, or `always`."""
        self.update(self._bar, completed=done, description=text)
        if self.disable and (always or time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES):
            self._last_line, left = time.monotonic(), self.tasks[0].time_remaining
            self.say(text if left is None else f"{text}  {timedelta(seconds=left)} left".lstrip(), done)
