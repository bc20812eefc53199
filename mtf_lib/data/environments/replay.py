"""A memory of the steps that some environments have taken."""

from collections.abc import Mapping

import numpy as np
import psutil

from mtf_lib.data.environments.episodes import Outcome, State
from mtf_lib.system.errors import UserError

# In the place of an action: the episode's last frame, or a frame that still waits for its action.
_NONE = -1
# While a checkpoint is written, memory holds the frames, a copy of them and the file.
_COPIES = 3


class Replay:
    """A ring of each environment's last frames. A frame is held once, however they are stacked."""

    def __init__(self, first: np.ndarray, capacity: int) -> None:
        """`first` has each environment's first observation. `capacity` is for them all."""
        count, self._stack, *frame = first.shape
        self._size = max(capacity // count, 2 * self._stack + 2)
        needed = first[0, 0].nbytes * self._size * count * _COPIES
        if needed > psutil.virtual_memory().total:
            raise UserError(
                f"A replay of {capacity:,} frames takes {needed / 2**30:.1f} GiB while it is "
                "saved, more than this host has. Lower replay_size."
            )
        ring = count, self._size
        self._arrays = {
            "frames": np.zeros((*ring, *frame), first.dtype),
            # How many frames of its episode came before.
            "ages": np.zeros(ring, np.int32),
            "actions": np.zeros(ring, np.int32),
            "rewards": np.zeros(ring, np.float32),
            "terminated": np.zeros(ring, bool),
        }
        self._written = np.zeros(count, np.int64)
        for row in range(count):
            self.begin_episode(row, first[row])

    def _append(self, row: int, observation: np.ndarray, age: int) -> None:
        place = row, self._written[row] % self._size
        self._arrays["frames"][place] = observation[-1]
        self._arrays["ages"][place] = age
        self._arrays["actions"][place] = _NONE
        self._written[row] += 1

    def begin_episode(self, row: int, observation: np.ndarray) -> None:
        """Notes that an environment has begun anew."""
        self._append(row, observation, age=0)

    def add(self, actions: np.ndarray, outcome: Outcome, observations: np.ndarray) -> None:
        """Notes a step of each environment. `observations` are what they show after it."""
        arrays = self._arrays
        for row, action in enumerate(actions):
            place = row, (self._written[row] - 1) % self._size
            arrays["actions"][place] = action
            arrays["rewards"][place] = outcome.reward[row]
            arrays["terminated"][place] = outcome.terminated[row]
            self._append(row, outcome.observation[row], arrays["ages"][place] + 1)
            if outcome.terminated[row] or outcome.truncated[row]:
                self.begin_episode(row, observations[row])

    def _stacked(self, row: int, places: np.ndarray) -> np.ndarray:
        """The observations at some places. Before an episode, its first frame is repeated."""
        ages = self._arrays["ages"][row, places % self._size]
        back = np.minimum(np.arange(self._stack)[::-1], ages[:, np.newaxis])
        return self._arrays["frames"][row, (places[:, np.newaxis] - back) % self._size]

    def sample(self, row: int, count: int, random: np.random.RandomState) -> State:
        """`count` steps of one environment, each equally likely. It must have taken some."""
        end = self._written[row]
        start = end - self._size + self._stack - 1 if end > self._size else 0
        places = np.zeros(0, np.int64)
        while len(places) < count:
            drawn = random.randint(start, end, count)
            has_action = self._arrays["actions"][row, drawn % self._size] != _NONE
            places = np.append(places, drawn[has_action])[:count]
        held = {
            name: self._arrays[name][row, places % self._size]
            for name in ("actions", "rewards", "terminated")
        }
        return held | {
            "before": self._stacked(row, places),
            "after": self._stacked(row, places + 1),
        }

    def state(self) -> State:
        """A copy of all that it holds."""
        filled = min(self._written.max(), self._size)
        arrays = {name: x[:, :filled].copy() for name, x in self._arrays.items()}
        return arrays | {"written": self._written.copy()}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        """Takes up the `state` of a replay of the same sizes."""
        self._written = state["written"].copy()
        for name, x in self._arrays.items():
            x[:, : state[name].shape[1]] = state[name]
