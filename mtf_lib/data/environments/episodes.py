"""Playing episodes, each of which follows from its seed and its actions."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mtf_lib.data.environments.settings import Environment
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

State = dict[str, np.ndarray]


def generator(*key: int) -> np.random.RandomState:
    """Random numbers for a key. This kind gives the same in every version of NumPy."""
    return np.random.RandomState(key)


class Outcome(NamedTuple):
    """What an action leads to. In an `Arena`, each is an array over its environments.

    Attributes:
        observation: The next one, which may be the episode's last.
        reward: As training sees it.
        terminated: The episode has ended by itself. If it was cut off, it is `truncated`.
    """

    observation: Any
    reward: Any
    terminated: Any
    truncated: Any


class Episode:
    """One instance of an environment, and the episode that it is in."""

    def __init__(self, environment: Environment, render_mode: str | None = None) -> None:
        self._settings = environment
        self.instance = environment.make(render_mode)

    def begin(self, *key: int) -> None:
        """Starts the episode of that key."""
        self.observation, _ = self.instance.reset(seed=int(generator(*key).randint(2**31)))
        self.actions: list[Any] = []
        self.score = 0.0
        self.is_over = False

    def step(self, action: Any) -> Outcome:
        """Takes one action."""
        self.observation, reward, terminated, truncated, _ = self.instance.step(action)
        if not (np.isfinite(reward) and np.isfinite(self.observation).all()):
            raise UserError(
                f"{self._settings.name} gave a reward or an observation that is not finite."
            )
        self.actions.append(action)
        self.score += float(reward)
        self.is_over = bool(terminated or truncated)
        seen = np.sign(reward) if self._settings.clip_rewards else reward
        return Outcome(self.observation, seen * self._settings.reward_scale, terminated, truncated)


class Arena:
    """The environments of training, one for each row of a batch. An episode follows on the last.

    Attributes:
        steps: How many each has taken.
        last_scores: That of each one's last whole episode, or NaN.
    """

    def __init__(self, environment: Environment, count: int, key: Sequence[int]) -> None:
        self._name = environment.name
        self._key = key
        self._episodes = [Episode(environment) for _ in range(count)]
        self._numbers = np.zeros(count, np.int64)
        self.last_scores = np.full(count, np.nan)
        self.steps = 0
        for row in range(count):
            self._begin(row)

    def _begin(self, row: int) -> None:
        self._episodes[row].begin(*self._key, row, self._numbers[row])

    @property
    def observations(self) -> np.ndarray:
        """What each environment shows now."""
        return np.stack([episode.observation for episode in self._episodes])

    def step(self, actions: np.ndarray) -> Outcome:
        """Takes an action in each."""
        outcomes = []
        for row, (episode, action) in enumerate(zip(self._episodes, actions, strict=True)):
            outcomes.append(episode.step(action))
            if episode.is_over:
                self.last_scores[row] = episode.score
                self._numbers[row] += 1
                self._begin(row)
        self.steps += 1
        return Outcome(*map(np.array, zip(*outcomes, strict=True)))

    def state(self) -> State:
        """All that `restore` needs: the number of each episode, and its actions so far."""
        return {
            "numbers": self._numbers.copy(),
            "last_scores": self.last_scores.copy(),
            "steps": np.asarray(self.steps),
            "observations": self.observations,
            "counts": np.array([len(episode.actions) for episode in self._episodes]),
            "actions": np.array([x for episode in self._episodes for x in episode.actions]),
        }

    def restore(self, state: Mapping[str, np.ndarray]) -> list[int]:
        """Plays each episode again up to where it was. Returns the rows that came out otherwise.

        Those begin their next episode.
        """
        self._numbers = state["numbers"].copy()
        self.last_scores = state["last_scores"].copy()
        self.steps = int(state["steps"])
        by_row = np.split(state["actions"], np.cumsum(state["counts"])[:-1])
        lost = []
        for row, episode in enumerate(self._episodes):
            self._begin(row)
            for action in by_row[row]:
                if not episode.is_over:
                    episode.step(action)
            if episode.is_over or not np.array_equal(
                episode.observation, state["observations"][row]
            ):
                lost.append(row)
                self._numbers[row] += 1
                self._begin(row)
        if lost:
            log.warning(
                "%s does not repeat an episode from its seed and its actions, so %d begin anew.",
                self._name,
                len(lost),
            )
        return lost
