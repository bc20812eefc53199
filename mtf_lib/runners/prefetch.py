"""Prepares input while the devices compute."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetched(items: Iterator[T], depth: int = 2) -> Generator[T, None, None]:
    """`items`, drawn `depth` ahead by another thread. Its errors are raised here."""

    def draw() -> T | None:
        return next(items, None)

    with ThreadPoolExecutor(1, "prefetch") as thread:
        ahead = deque(thread.submit(draw) for _ in range(depth))
        while (item := ahead.popleft().result()) is not None:
            ahead.append(thread.submit(draw))
            yield item
