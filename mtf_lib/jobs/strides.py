"""How many steps to start at once."""

import time

from mtf_lib.cluster.hosts import Hosts
from mtf_lib.runners.base import Advance, Arrays

_STRIDE_SECONDS = 0.5
_LONGEST_STRIDE = 1000


class Strides:
    """Runs steps in strides that keep the devices busy for about half a second each.

    Args:
        activity: What the steps do, for the message if a host does not answer.
        least: The fewest steps worth starting at once.
    """

    def __init__(self, hosts: Hosts, activity: str, least: int = 1) -> None:
        """Starts with strides of `least` steps, until their time has been measured.

        A stride is the steps that are started at once. `activity` names them if a host stalls.
        """
        self._hosts = hosts
        self._activity = activity
        self._least = least
        self._stride = least
        self.seconds_per_step = 0.0

    def advance(self, advance: Advance, at_most: int) -> list[Arrays]:
        """Runs a stride, about half a second of steps, and gives each step's outputs.

        `advance(n)` runs n steps, and n is no more than `at_most`. Their time decides the next
        stride's length, on which all hosts agree.
        """
        count = min(self._stride, at_most)
        start = time.monotonic()
        with self._hosts.deadline(self._activity):
            outputs = advance(count)
            self.seconds_per_step = max(time.monotonic() - start, 1e-9) / count
            fitting = min(int(_STRIDE_SECONDS / self.seconds_per_step), _LONGEST_STRIDE)
            self._stride = min(self._hosts.exchange("pace", max(fitting, self._least)))
        return outputs
