"""A model of video as an environment."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import scope
from mtf_lib.data.environments.episodes import Outcome
from mtf_lib.data.features import Feature
from mtf_lib.data.video.clips import ACTIONS, FRAMES, REWARDS

if TYPE_CHECKING:
    from mtf_lib.jobs.loaded_run import LoadedRun

SCOPE = "world"
_SIGNS = 3
# A reward's class tells its sign, and whether the episode ends with it.
REWARD_CLASSES = 2 * _SIGNS
_NOISE = Feature("noise", ())


def as_clips(steps: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Steps from a replay, as clips whose last frame is to be predicted."""
    frames = np.concatenate([steps["before"], steps["after"][:, -1:]], axis=1)
    classes = np.sign(steps["rewards"]).astype(int) + 1 + _SIGNS * steps["terminated"]
    # Only the newest action is known, and only that is read.
    by_frame = {ACTIONS: steps["actions"], REWARDS: classes}
    return {FRAMES: frames} | {
        k: x[:, np.newaxis].repeat(frames.shape[1], 1) for k, x in by_frame.items()
    }


def _next_frame(world: Any, batch: Mapping[str, mtf.Tensor]) -> dict[str, mtf.Tensor]:
    with scope(SCOPE):
        return world.continued(batch, RandomStream(batch[_NOISE.name]))


class Imagined:
    """Environments whose steps a world model predicts, each with its own random numbers.

    Args:
        restart: Gives a row the observation to go on from, once its episode has ended.
    """

    def __init__(
        self,
        run: "LoadedRun",
        world: Any,
        observations: np.ndarray,
        randoms: Sequence[np.random.RandomState],
        restart: Callable[[int], np.ndarray] | None = None,
    ) -> None:
        self._run = run
        self._fn = run.built_once(_next_frame, lambda: functools.partial(_next_frame, world))
        self._features = [*world.example_format.arrays[:2], _NOISE]
        self._randoms = randoms
        self._restart = restart
        self.observations = observations

    def step(self, actions: np.ndarray) -> Outcome:
        """Predicts a frame and a reward for an action in each."""
        model: Any = self._run.model
        frames = np.concatenate(
            [self.observations, np.zeros_like(self.observations[:, :1])], axis=1
        )
        given = {
            FRAMES: frames,
            ACTIONS: actions[:, np.newaxis].repeat(frames.shape[1], axis=1),
            _NOISE.name: np.array([x.randint(2**31) for x in self._randoms]),
        }
        predicted = self._run.computed(self._fn, self._features, given)
        after = np.concatenate([self.observations[:, 1:], np.uint8(predicted[FRAMES])], axis=1)
        ends, signs = np.divmod(predicted[REWARDS][:, 0], _SIGNS)
        self.observations = after.copy()
        if self._restart:
            for row in np.flatnonzero(ends).tolist():
                self.observations[row] = self._restart(row)
        rewards = (signs - 1) * model.environment.reward_scale
        return Outcome(after, rewards, ends > 0, np.zeros(len(ends), bool))
