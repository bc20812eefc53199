"""Ends the process when something that it waits for takes too long.

A thread that is stuck in a collective or in a call to a lost TPU cannot be interrupted.
"""

import threading
import time
from collections.abc import Callable

_TICK_SECONDS = 0.25


class Watchdog:
    """Timers on a thread of their own. One that runs out calls `on_expiry` with its complaint."""

    def __init__(self, on_expiry: Callable[[str], None]) -> None:
        """Starts the thread that calls `on_expiry` with the message of any timer that runs out."""
        self._on_expiry = on_expiry
        self._timers: dict[object, tuple[int, str]] = {}
        # Time is counted in ticks, so that a pause of this very process blames nobody else.
        self._ticks = 0
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def arm(self, key: object, seconds: float, complaint: str) -> None:
        """Starts the timer `key`, or starts it afresh.

        Unless it is disarmed within `seconds`, `on_expiry` gets the error message `complaint`.
        """
        last_tick = self._ticks + round(seconds / _TICK_SECONDS)
        self._timers[key] = last_tick, complaint

    def disarm(self, key: object) -> None:
        """Stops the timer `key`, if it is running."""
        self._timers.pop(key, None)

    def _watch(self) -> None:
        """Counts ticks for ever, and reports every timer that has run out."""
        while True:
            time.sleep(_TICK_SECONDS)
            self._ticks += 1
            for last_tick, complaint in list(self._timers.values()):
                if last_tick < self._ticks:
                    self._on_expiry(complaint)
