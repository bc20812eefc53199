"""Begins some work on a thread of its own, before its result is asked for."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")

# Most mistakes in data or checkpoints show sooner. No work is then begun in vain.
_DELAY_SECONDS = 0.3
_THREAD_NAME = "head start"


def is_any_running() -> bool:
    """Whether some work is still going on. It cannot be stopped, and Python would wait for it."""
    return any(thread.name == _THREAD_NAME for thread in threading.enumerate())


class HeadStart(Generic[T]):
    """Calls `work` in the background, unless its result is wanted or dropped very soon."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self._future: Future[T] = Future()
        self._timer = threading.Timer(_DELAY_SECONDS, self._run)
        self._timer.name = _THREAD_NAME
        self._timer.start()

    def _run(self) -> None:
        if self._future.set_running_or_notify_cancel():
            try:
                self._future.set_result(self._work())
            except BaseException as error:
                self._future.set_exception(error)

    def cancel(self) -> bool:
        """Keeps the work from beginning. False if it has begun already."""
        self._timer.cancel()
        return self._future.cancel()

    def result(self) -> T:
        """Waits for the work, or does it now. Any error of the work is raised here."""
        return self._work() if self.cancel() else self._future.result()
