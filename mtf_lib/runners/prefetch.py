"""Prepares input while the devices compute."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.001


@dataclass
class InputWait:
    """How long the devices have stood idle for want of input.

    A host that is ahead of its devices also waits for input, but that costs nothing.

    Attributes:
        is_idle: Tells whether the devices have finished all the steps that were started.
    """

    seconds: float = 0.0
    is_idle: Callable[[], bool] = lambda: True


def prefetched(items: Iterator[T], waiting: InputWait, depth: int = 2) -> Generator[T, None, None]:
    """Yields `items`, while another thread reads up to `depth` of them ahead.

    That thread's errors are raised here. Time that idle devices spend waiting goes to `waiting`.
    """

    def read_next() -> T | None:
        return next(items, None)

    with ThreadPoolExecutor(1, "prefetch") as thread:
        futures = deque(thread.submit(read_next) for _ in range(depth))
        while True:
            oldest = futures.popleft()
            # The clock starts only once the devices have run out of work.
            while not oldest.done() and not waiting.is_idle():
                wait([oldest], _POLL_SECONDS)
            start = time.perf_counter()
            item = oldest.result()
            if item is None:
                return
            waiting.seconds += time.perf_counter() - start
            futures.append(thread.submit(read_next))
            yield item
