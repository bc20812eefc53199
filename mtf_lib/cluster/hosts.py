"""The processes of one job, and how they agree."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Hosts:
    """A job of one process. A runner that spans several overrides all of this."""

    index = 0
    count = 1

    @property
    def leads(self) -> bool:
        """Whether this host logs, and writes the files of which a run has only one."""
        return self.index == 0

    def exchange(self, topic: str, value: Any = None) -> list[Any]:
        """Waits for every host's `value`, which JSON must be able to hold.

        All hosts make the same exchanges on a topic, in one order and from one thread.
        """
        return [value]

    @contextmanager
    def deadline(self, activity: str) -> Iterator[None]:
        """Ends the job if the block hangs, as it does when another host is stuck."""
        yield

    def leave(self, status: int, failure: str | None = None) -> None:
        """Call last. A `failure` ends the other hosts too."""
