"""What a run shows: a live bar on a terminal, and plain lines in a pipe."""

import datetime
import os
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress

from rffm.pretrain.meter import Rates

SECONDS_BETWEEN_LINES = 10


class Display(Progress):
    def __init__(self, steps: int, quiet: bool) -> None:
        console = Console(quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)
        columns = BarColumn(60), MofNCompleteColumn()
        hidden = quiet or not console.is_interactive
        super().__init__(*columns, console=console, transient=True, disable=hidden, refresh_per_second=2)
        self._steps, self._bar = steps, self.add_task("starting", total=steps)
        self._last_line = -float("inf")

    def get_renderables(self) -> Iterator[RenderableType]:
        yield self.make_tasks_table(self.tasks)
        yield from (task.description for task in self.tasks)  # on a line of its own, to fit in 80 columns

    def say(self, text: str, step: int | None = None) -> None:
        """A run outlives its output: a log's disk may fill up, and Ctrl-C ends `tee` before the run has saved."""
        try:
            self.console.print(text if step is None else f"step {step}/{self._steps}  {text}")
        except (OSError, SystemExit):  # rich exits on a broken pipe
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self.console.file.fileno())

    def trained(self, step: int, loss: float, rates: Rates | None) -> None:
        text = f"loss {loss:.4f}"
        if rates:
            left = datetime.timedelta(seconds=round((self._steps - step) / rates.steps_per_second))
            speeds = f"{_short(rates.tokens_per_second)} tokens/s  {_short(rates.samples_per_second)} samples/s"
            text += f"  {speeds}  {_short(rates.flops_per_second)} FLOP/s  {left} left"
        if not self.disable:
            self.update(self._bar, completed=step, description=text)
        elif step == self._steps or time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.say(text, step)


def _short(value: float) -> str:
    for prefix in "", "k", "M", "G", "T":
        if value < 999.5:
            return f"{value:.3g}{prefix}"
        value /= 1000
    return f"{value:.3g}P"
