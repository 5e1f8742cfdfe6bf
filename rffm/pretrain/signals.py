"""SIGTERM and Ctrl-C, put off until the run can save."""

import signal
import threading
from typing import Any

from rffm.errors import Interrupted


class Signals:
    def __init__(self) -> None:
        self._received: int | None = None
        self._handlers: dict[int, Any] = {}

    def defer(self) -> None:
        """From now on they are only noted, however many come. Python gives signals to its main thread alone."""
        if not self._handlers and threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}

    def check(self) -> None:
        if self._received:
            raise Interrupted(128 + self._received)

    def close(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: object) -> None:
        self._received = self._received or number
