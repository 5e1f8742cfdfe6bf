"""What a run shows: a live bar on a terminal, and plain lines in a pipe."""

import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_LINES = 10


class Display(Progress):
    def __init__(self, steps: int, quiet: bool) -> None:
        console = Console(quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        super().__init__(*columns, console=console, transient=True, disable=not console.is_interactive)
        self._steps, self._bar = steps, self.add_task("starting", total=steps)
        self._last_line = -float("inf")

    def say(self, text: str) -> None:
        self.console.print(text)

    def trained(self, step: int, loss: float, tokens_per_second: float) -> None:
        text = f"loss {loss:.4f}  {tokens_per_second:,.0f} tokens/s"
        self.update(self._bar, completed=step, description=text)
        if self.disable and (step == self._steps or time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES):
            self._last_line = time.monotonic()
            self.say(f"step {step}/{self._steps}  {text}")
