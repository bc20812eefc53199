"""The thread that steps the engine, and the limit on what may wait for it."""

import threading
import traceback
from collections.abc import Sequence

from mtf_lib.engine.base import Engine
from mtf_lib.engine.rows import Row
from mtf_lib.serving.errors import ApiError
from mtf_lib.system.progress import log


class Worker:
    """Runs the engine whenever it has rows, for as long as a `with` block lasts.

    Attributes:
        capacity: The most rows that may be running or waiting.
    """

    def __init__(self, engine: Engine, max_queue: int) -> None:
        self.engine = engine
        self.capacity = engine.slots + max_queue
        self._has_news = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)

    def _run(self) -> None:
        while not self._is_closing:
            self._has_news.wait()
            self._has_news.clear()
            while self.engine.is_busy and not self._is_closing:
                try:
                    self.engine.step()
                except Exception:
                    # The rows of that step have been told, and later ones start afresh.
                    log.error("Error: A step has failed.\n%s", traceback.format_exc())

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def check_room(self, rows: int = 1) -> None:
        """Refuses that many more rows, if the queue cannot take them now."""
        if self.engine.waiting + len(self.engine.running) + rows > self.capacity:
            raise ApiError("The queue is full. Try again soon.", code="queue_full", status=429)

    def submit(self, rows: Sequence[Row]) -> None:
        """Queues all the rows of a request, or none."""
        self.check_room(len(rows))
        self.engine.add(rows)
        self._has_news.set()

    def __enter__(self) -> "Worker":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closing = True
        self._has_news.set()
        self._thread.join()
