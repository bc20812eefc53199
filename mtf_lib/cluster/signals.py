"""Turns SIGTERM and Ctrl-C into a request that the job meets between steps."""

import signal
import threading
from typing import Any


class StopRequest:
    """While entered, `number` is the signal that came, or 0. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.number = 0
        self._earlier: dict[int, Any] = {}

    def _receive(self, number: int, _: object) -> None:
        if number == signal.SIGINT == self.number:
            raise KeyboardInterrupt
        self.number = min(number, self.number or number)

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGTERM, signal.SIGINT:
                self._earlier[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)
