"""Turns SIGTERM and Ctrl-C into a request that the job meets between steps."""

import signal
import threading
from typing import Any


class StopRequest:
    """Catches SIGTERM and Ctrl-C while the block runs. A second Ctrl-C interrupts it at once.

    Attributes:
        number: The signal that came, or 0.
    """

    def __init__(self) -> None:
        self.number = 0
        self._previous_handlers: dict[int, Any] = {}

    def _receive(self, number: int, _: object) -> None:
        """Notes a signal. Ctrl-C outranks SIGTERM, so that a second one is recognized."""
        if self.number != signal.SIGINT:
            self.number = number
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    def __enter__(self) -> "StopRequest":
        """Catches SIGTERM and Ctrl-C from now on. Python allows that only in the main thread."""
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGTERM, signal.SIGINT:
                self._previous_handlers[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
