"""Proximal policy optimization (Schulman et al., 2017)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.random import RandomStream
from mtf_lib.data.environments.episodes import State, generator
from mtf_lib.data.environments.settings import OBSERVATION
from mtf_lib.data.features import Feature
from mtf_lib.interfaces.loss import Loss, MaskedBatch
from mtf_lib.interfaces.objective import Frozen
from mtf_lib.objectives.reinforcement.playing import (
    ACTING,
    CHOOSING,
    Playing,
    by_environment,
    consult,
    drawn_actions,
    folded,
)
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count, NonNegative, Rate, Share, Whole

if TYPE_CHECKING:
    from mtf_lib.jobs.loaded_run import LoadedRun

_HALF_LOG_TAU = math.log(math.tau) / 2
_OF_EACH_STEP = ("log_probability", "advantage", "target")


def _log_probabilities(said: State, actions: np.ndarray) -> np.ndarray:
    outputs = said["outputs"].astype(float)
    if "log_stddev" in said:
        squares = np.square((actions - outputs) / np.exp(said["log_stddev"]))
        return -(squares / 2 + said["log_stddev"] + _HALF_LOG_TAU).sum(axis=1)
    return outputs[np.arange(len(actions)), actions] - np.logaddexp.reduce(outputs, axis=1)


@dataclass(frozen=True, kw_only=True)
class PPO(Playing):
    """Plays a rollout in each environment, and then takes `epochs * minibatches` steps on it.

    A step has every environment, and one of `minibatches` random parts of its rollout.

    Attributes:
        rollout: The steps that each environment takes.
        epochs: The passes over each rollout.
        minibatches: The updates of each pass.
        trace_decay: Lambda of the generalized advantage.
        clip: A probability's ratio to the old one counts only within 1 plus or minus this.
        value_weight: That of the value's squared error.
        entropy_weight: That of the bonus for the policy's entropy.
    """

    rollout: Annotated[int, Whole(most=2**20)] = 200
    epochs: Count = 15
    minibatches: Count = 1
    trace_decay: Share = 0.95
    clip: Rate = 0.2
    value_weight: NonNegative = 1.0
    entropy_weight: NonNegative = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        name = type(self).__name__
        if self.rollout % self.minibatches:
            raise UserError(f"{name}.rollout must be a multiple of {name}.minibatches.")

    def step_features(self, model: Any) -> list[Feature]:
        time = ("_time", self.rollout // self.minibatches)
        spaces = model.environment.spaces
        action = Feature("action", (time,))
        if spaces.are_continuous:
            action = Feature("action", (time, ("_actions", spaces.actions)), "float32")
        observation = Feature(
            OBSERVATION, (time, *spaces.observation.dims), spaces.observation.dtype
        )
        return [observation, action, *(Feature(name, (time,), "float32") for name in _OF_EACH_STEP)]

    # On the host.

    def advantages(
        self, rewards: np.ndarray, values: np.ndarray, later: np.ndarray, ends: np.ndarray
    ) -> np.ndarray:
        """Generalized advantages, from arrays of [environments, steps].

        `later` is the value of the state that a step leads to, and `ends` marks an episode's last.
        """
        advantages = rewards + self.discount * later - values
        for step in reversed(range(rewards.shape[1] - 1)):
            carried = self.discount * self.trace_decay * advantages[:, step + 1]
            advantages[:, step] += np.where(ends[:, step], 0, carried)
        return advantages

    def collect(self, run: "LoadedRun", world: Any, step: int) -> State:
        """A rollout in a `world` that has `observations` and `step`, as [environments, steps]."""
        observations = world.observations
        randoms = [generator(run.seed, ACTING, step, row) for row in range(len(observations))]
        said = consult(run, observations, with_value=True)
        steps = []
        for _ in range(self.rollout):
            actions = drawn_actions(said, randoms, temperature=1)
            outcome = world.step(actions)
            taken = {OBSERVATION: observations, "action": actions, "value": said["value"]}
            taken["log_probability"] = _log_probabilities(said, actions)
            observations = world.observations
            said = consult(run, observations, with_value=True)
            later = said["value"]
            if outcome.truncated.any():  # Such an episode would have gone on from its last state.
                later = consult(run, outcome.observation, with_value=True)["value"]
            taken["later"] = np.where(outcome.terminated, 0, later)
            steps.append(
                taken | {"reward": outcome.reward, "end": outcome.terminated | outcome.truncated}
            )
        rollout = {name: np.stack([x[name] for x in steps], axis=1) for name in steps[0]}
        values = rollout["value"]
        advantages = self.advantages(
            *(rollout.pop(x).astype(float) for x in ("reward", "value", "later", "end"))
        )
        standardized = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        return rollout | {"advantage": standardized, "target": advantages + values}

    def minibatch(self, run: "LoadedRun", world: Any, step: int) -> State:
        """A step's part of the rollout. `world()` gives where to play a new one, if that is due."""
        kept = self.experience(run).kept
        epoch, part = divmod(step, self.minibatches)
        is_current = "action" in kept and kept["action"].shape[1] == self.rollout
        if not (
            is_current and kept["first_step"] == step - step % (self.epochs * self.minibatches)
        ):
            kept |= self.collect(run, world(), step)
            kept["first_step"] = np.asarray(step - step % (self.epochs * self.minibatches))
            self.check_hosts_agree(run)
        rows = np.arange(len(kept["action"]))
        orders = [
            generator(run.seed, CHOOSING, epoch, row).permutation(self.rollout)
            for row in rows.tolist()
        ]
        chosen = np.reshape(orders, (len(rows), self.minibatches, -1))[:, part]
        return {
            name: kept[name][rows[:, np.newaxis], chosen]
            for name in (OBSERVATION, "action", *_OF_EACH_STEP)
        }

    def draw_batch(
        self, run: "LoadedRun", batch: Mapping[str, np.ndarray], step: int
    ) -> Mapping[str, Any]:
        return self.minibatch(run, lambda: self.experience(run), step) | self.figures(run)

    # On the devices.

    def losses(
        self, model: Any, batch: MaskedBatch, random: RandomStream | None, frozen: Frozen
    ) -> Any:
        """The clipped surrogate, plus the value's squared error, less the entropy."""
        observation, action, old, advantage, target = (
            folded(batch[name]) for name in (OBSERVATION, "action", *_OF_EACH_STEP)
        )
        outputs = model.action_outputs(observation)
        actions = outputs.shape[-1]
        if model.environment.spaces.are_continuous:
            log_stddev = mtf.broadcast(model.log_stddev(outputs), outputs.shape)
            squares = mtf.square((action - outputs) * mtf.exp(-log_stddev))
            terms = -(squares / 2 + log_stddev + _HALF_LOG_TAU)
            entropies = log_stddev + (_HALF_LOG_TAU + 0.5)
        else:
            of_all = mtf.log_softmax(outputs, actions)
            terms = of_all * mtf.one_hot(action, actions)
            entropies = -mtf.exp(of_all) * of_all
        ratio = mtf.exp(mtf.reduce_sum(terms, reduced_dim=actions) - old)
        clipped = mtf.minimum(mtf.maximum(ratio, 1 - self.clip), 1 + self.clip)
        is_clipped = mtf.less(clipped * advantage, ratio * advantage)
        surrogate = ops.select(is_clipped, mtf.stop_gradient(clipped), ratio) * advantage
        figures = {
            "value_loss": mtf.square(model.value(observation) - target),
            "entropy": mtf.reduce_sum(entropies, reduced_dim=actions),
            "clipped": mtf.to_float(is_clipped),
        }
        loss = figures["value_loss"] * self.value_weight - figures["entropy"] * self.entropy_weight
        metrics = {name: by_environment(x, batch.mask) for name, x in figures.items()}
        return Loss(
            by_environment(loss - surrogate, batch.mask), metrics=metrics | self.logged(batch)
        )
