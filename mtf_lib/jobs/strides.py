"""How many steps to start at once."""

import time
from collections.abc import Callable

from mtf_lib.runners.base import Advance, Arrays, Runner

_STRIDE_SECONDS = 0.5
_LONGEST_STRIDE = 1000


class Strides:
    """Runs steps in strides of about half a second, with the next one started while one is read.

    Attributes:
        in_flight: How many steps have been started, whose outputs are still to be fetched.
        signal: The largest of the numbers that the hosts gave to the last `advance`.
    """

    def __init__(self, runner: Runner, activity: str, least: int = 1) -> None:
        """Starts with strides of `least` steps, until their time has been measured.

        `activity` says what the steps do, for the message if a host does not answer.
        """
        self._hosts = runner.hosts
        self._runs_ahead = runner.runs_ahead
        self._activity = activity
        self._least = least
        self._stride = least
        self._last_end = 0.0
        self.in_flight = 0
        self.signal = 0
        self.seconds_per_step = 0.0

    def advance(
        self, advance: Advance, at_most: int, signal: Callable[[], int] = lambda: 0
    ) -> list[Arrays]:
        """Gives the outputs of a stride of steps. With those ahead, it starts `at_most`.

        Their time decides the next stride's length. The hosts agree on that, and share `signal()`,
        in one exchange of a fixed size.
        """
        count = min(self._stride, at_most)
        ahead = min(self._stride, at_most - count) if self._runs_ahead else 0
        start = self._last_end if self.in_flight else time.monotonic()
        with self._hosts.deadline(self._activity):
            outputs = advance(count, ahead)
            self.in_flight = max(self.in_flight - count, ahead)
            self._last_end = time.monotonic()
            self.seconds_per_step = max(self._last_end - start, 1e-9) / count
            self.signal, slowest = self._hosts.largest("pace", [signal(), self.seconds_per_step])
        self._stride = max(min(int(_STRIDE_SECONDS / slowest), _LONGEST_STRIDE), self._least)
        return outputs
