"""Deep Q-learning (Mnih et al., 2015)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.narrow_form import FLOAT32
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variable import Role
from mtf_lib.core.variables import scope
from mtf_lib.data.environments.episodes import generator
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
    folded,
)
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count, Rate

if TYPE_CHECKING:
    from mtf_lib.jobs.loaded_run import LoadedRun

_TARGET = "target/"


@dataclass(frozen=True, kw_only=True)
class DQN(Playing):
    """At each update every environment takes `play_steps`, and gives `samples` from its replay.

    Settings that count frames count those of all the environments together.

    Attributes:
        play_steps: The steps that each environment takes for one update.
        samples: The past steps of each environment that an update reads.
        replay_size: The frames that it remembers.
        warmup_frames: These are played at random, before the first update.
        exploration: The share of random actions, to which that falls over `exploration_frames`.
        exploration_frames: The frames over which random actions become rare.
        target_period: The updates between two copies of the network that gives the targets.
    """

    play_steps: Count = 1
    samples: Count = 8
    replay_size: Count = 1_000_000
    warmup_frames: Count = 20_000
    exploration: Rate = 0.01
    exploration_frames: Count = 250_000
    target_period: Count = 2000

    @property
    def replay_capacity(self) -> int:
        return self.replay_size

    def step_features(self, model: Any) -> list[Feature]:
        spaces = model.environment.spaces
        if spaces.are_continuous:
            raise UserError(f"The actions of {model.environment.name} are continuous. Use PPO.")
        time = ("_time", self.samples)
        dims, dtype = (time, *spaces.observation.dims), spaces.observation.dtype
        return [
            *(Feature(name, dims, dtype) for name in (OBSERVATION, "after")),
            Feature("actions", (time,)),
            Feature("rewards", (time,), "float32"),
            Feature("terminated", (time,), "bool"),
        ]

    def _take_a_step(self, run: "LoadedRun") -> None:
        """In each environment: the best action, or now and then a random one."""
        model: Any = run.model
        experience = self.experience(run)
        observations = experience.observations
        steps, rows = experience.arena.steps, len(observations)
        fallen = (steps * rows - self.warmup_frames) / self.exploration_frames
        share = np.interp(fallen, [0, 1], [1, self.exploration])
        chance, choice = np.transpose(
            [generator(run.seed, ACTING, steps, row).rand(2) for row in range(rows)]
        )
        actions = (choice * model.environment.spaces.actions).astype(int)
        if share < 1:
            best = consult(run, observations)["outputs"].argmax(axis=1)
            actions = np.where(chance < share, actions, best)
        experience.step(actions)

    def draw_batch(
        self, run: "LoadedRun", batch: Mapping[str, np.ndarray], step: int
    ) -> Mapping[str, Any]:
        experience = self.experience(run)
        assert experience.replay
        rows = len(experience.observations)
        if experience.kept.get("played_for") != step:
            at_least = experience.arena.steps + self.play_steps
            while experience.arena.steps < max(at_least, self.warmup_frames / rows):
                self._take_a_step(run)
            experience.kept["played_for"] = np.asarray(step)
        if step % self.target_period == 0:
            self.check_hosts_agree(run)
        by_row = [
            experience.replay.sample(row, self.samples, generator(run.seed, CHOOSING, step, row))
            for row in range(rows)
        ]
        drawn = {name: np.stack([x[name] for x in by_row]) for name in by_row[0]}
        return drawn | {OBSERVATION: drawn["before"]} | self.figures(run)

    def _target_outputs(self, model: Any, observation: mtf.Tensor) -> mtf.Tensor:
        """The values by the older copy of the network, which is renewed when that is due."""
        graph = observation.graph
        if graph.weight_settings.format != FLOAT32:
            raise UserError("DQN keeps a copy of its network in floats, so it takes no --weights.")
        with scope(_TARGET.rstrip("/")), graph.declaring(role=Role.OPTIMIZER):
            outputs = model.action_outputs(observation)
        is_due = mtf.equal(mtf.mod(graph.inputs["step"], self.target_period), 0)
        variables = graph.name_to_variable
        for name, copy in variables.items():
            if name.startswith(_TARGET):
                original = variables[name.removeprefix(_TARGET)].value
                mtf.assign(copy, ops.select(is_due, original, copy.value))
        return mtf.stop_gradient(outputs)

    def losses(
        self, model: Any, batch: MaskedBatch, random: RandomStream | None, frozen: Frozen
    ) -> Loss:
        """The Huber loss between an action's value, and its reward plus the best next value."""
        outputs = model.action_outputs(folded(batch[OBSERVATION]))
        actions = outputs.shape[-1]
        chosen = mtf.one_hot(folded(batch["actions"]), actions)
        value = mtf.reduce_sum(outputs * chosen, reduced_dim=actions)
        best = mtf.reduce_max(
            self._target_outputs(model, folded(batch["after"])), reduced_dim=actions
        )
        goes_on = mtf.logical_not(folded(batch["terminated"]))
        error = value - folded(batch["rewards"]) - ops.select(goes_on, best, 0) * self.discount
        slope = mtf.stop_gradient(mtf.minimum(mtf.maximum(error, -1.0), 1.0))
        huber = slope * (error - slope / 2)
        metrics = {"value": by_environment(value, batch.mask), **self.logged(batch)}
        return Loss(by_environment(huber, batch.mask), metrics=metrics)
