"""Turns SIGTERM and Ctrl-C into a request to stop, which the run answers between steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Interrupted(BaseException):
    """A signal came while there was nothing to save."""


class Signals:
    def __init__(self) -> None:
        self.received = ""
        self._interrupting = False

    def _handle(self, number: int, frame: Any) -> None:
        self.received = signal.Signals(number).name
        if self._interrupting:
            self._interrupting = False
            raise Interrupted

    @contextmanager
    def catching(self) -> Iterator["Signals"]:
        """A repeated signal changes nothing: schedulers and shells often deliver one twice."""
        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield self
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        if self.received:
            raise Interrupted
        self._interrupting = True
        try:
            yield
        finally:
            self._interrupting = False
