"""The processes of one job, and how they agree."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from mtf_lib.cluster.watchdog import Watchdog
from mtf_lib.system.errors import FAILED, UserError
from mtf_lib.system.progress import log


class Hosts:
    """The processes of a job, as one of them sees them. This base class is a job of one process.

    Attributes:
        index: The number of this host, from 0.
        count: How many hosts the job has.
    """

    index = 0
    count = 1

    @property
    def is_leader(self) -> bool:
        """Whether this host logs, and writes the files of which a run has only one."""
        return self.index == 0

    def exchange(self, topic: str, value: Any = None, patient: bool = False) -> list[Any]:
        """Gives `value` to all hosts, and returns every host's value in the order of their numbers.

        JSON must be able to hold `value`. `topic` names a series of exchanges, which all hosts make
        in one order and from one thread. The wait has a deadline unless `patient` is set. In this
        base class the job has only one host.
        """
        return [value]

    def largest(self, topic: str, numbers: Sequence[Any]) -> list[Any]:
        """For each of `numbers`, the largest that any host gives in its place.

        Unlike that of `exchange`, the answer does not grow with the hosts, so it suits every step.
        """
        return list(numbers)

    def check_alike(self, facts: Mapping[str, Any]) -> None:
        """Refuses to go on unless all hosts have the same value for each of the named `facts`.

        Hosts that read different copies of a file would mix their data up, or hang.
        """
        facts_by_host = self.exchange("alike", {name: str(fact) for name, fact in facts.items()})
        leader_facts = facts_by_host[0]
        for host, host_facts in enumerate(facts_by_host):
            for name in facts:
                if host_facts[name] != leader_facts[name]:
                    raise UserError(f"Hosts 0 and {host} differ in their {name}.")

    @contextmanager
    def deadline(self, activity: str) -> Iterator[None]:
        """Ends the job if the block hangs on another machine. A lone host has no deadlines.

        `activity` says what the block does, such as 'compiling', for the error message.
        """
        yield

    def __enter__(self) -> "Hosts":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Leaves the job. An error ends the other hosts too."""


class WatchedHost(Hosts):
    """A process that depends on other machines, and so keeps deadlines."""

    def __init__(self, stall_timeout: float) -> None:
        """Starts a watchdog, which aborts this process if a deadline passes.

        `stall_timeout` is how many seconds a step, a compilation or a save may take.
        """
        self._stall_timeout = stall_timeout
        self._watchdog = Watchdog(self.abort)

    def abort(self, cause: str, status: int = FAILED) -> NoReturn:
        """Logs the cause, and ends the process at once, even if its other threads are stuck."""
        log.error("Error: %s", cause)
        os._exit(status)

    @contextmanager
    def deadline(self, activity: str) -> Iterator[None]:
        """Ends the process if the block takes longer than the stall timeout.

        `activity` says what the block does, such as 'compiling', for the error message.
        """
        complaint = (
            f"No progress in {activity} for {self._stall_timeout} s: a host or a device has hung. "
            "If it is only slow, raise --stall_timeout."
        )
        key = object()
        self._watchdog.arm(key, self._stall_timeout, complaint)
        try:
            yield
        finally:
            self._watchdog.disarm(key)
