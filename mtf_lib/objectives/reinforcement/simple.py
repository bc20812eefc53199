"""Simulated policy learning (Kaiser et al., 2019)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import scope
from mtf_lib.data.environments.episodes import generator
from mtf_lib.data.environments.settings import OBSERVATION
from mtf_lib.data.features import Feature
from mtf_lib.data.video.clips import ACTIONS, FRAMES, REWARDS
from mtf_lib.interfaces.loss import Loss, MaskedBatch
from mtf_lib.interfaces.objective import Frozen, Metrics
from mtf_lib.objectives.reinforcement import imagining
from mtf_lib.objectives.reinforcement.playing import (
    ACTING,
    CHOOSING,
    IMAGINING,
    by_environment,
    consult,
    drawn_actions,
    folded,
)
from mtf_lib.objectives.reinforcement.ppo import PPO
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count, CountOrZero, InstanceOf, Whole

if TYPE_CHECKING:
    from mtf_lib.jobs.loaded_run import LoadedRun

_CLIP_ARRAYS = (FRAMES, ACTIONS, REWARDS)


@dataclass(frozen=True, kw_only=True)
class SimPLe(PPO):
    """A world model learns from all real play, and PPO from rollouts inside it, from real frames.

    Each step trains both. A round begins with more real play, by the policy as it then is.

    Attributes:
        world: A model of video. Its sizes of frames, actions and rewards are set here.
        round_steps: The updates of a round.
        round_frames: The real steps of a round, in all the environments together.
        clips: How many real steps of each environment an update of the world reads.
        replay_size: The real frames that it remembers.
        warmup_steps: Over these first updates, only the world learns.
        planning_steps: If above 0, whole episodes try each action in the world for this many steps.
    """

    world: Annotated[Any, InstanceOf("continued")] = None
    round_steps: Count = 15_000
    round_frames: Count = 6400
    clips: Count = 1
    replay_size: Count = 200_000
    warmup_steps: CountOrZero = 30_000
    planning_steps: Annotated[int, Whole(0, 1024)] = 0

    @property
    def replay_capacity(self) -> int:
        return self.replay_size

    def world_for(self, model: Any) -> Any:
        """The world model, at the sizes of the policy's environment."""
        spaces = model.environment.spaces
        if spaces.are_continuous or not spaces.has_images:
            raise UserError(
                f"SimPLe needs pictures and discrete actions, unlike {model.environment.name}."
            )
        stack, rows, columns, colors = spaces.observation.shape
        sizes = {"image_size": (rows, columns), "colors": colors, "num_actions": spaces.actions}
        frames = {"input_frames": stack, "output_frames": 1}
        world = replace(self.world, **sizes, **frames, reward_classes=imagining.REWARD_CLASSES)
        if world.window != stack:
            raise UserError(
                f"SimPLe needs a world that reads all {stack} frames at once: a BasicNextFrame."
            )
        return world

    def step_features(self, model: Any) -> list[Feature]:
        arrays = self.world_for(model).example_format.arrays
        clips = (replace(x, dims=(("_clips", self.clips), *x.dims)) for x in arrays)
        return [*super().step_features(model), *clips]

    # On the host.

    def _play_a_round(self, run: "LoadedRun", number: int) -> None:
        experience = self.experience(run)
        rows = len(experience.observations)
        randoms = [generator(run.seed, ACTING, number, row, 0) for row in range(rows)]
        for _ in range(-(-self.round_frames // rows)):
            experience.step(drawn_actions(consult(run, experience.observations), randoms, 1))
        experience.kept["round"] = np.asarray(number)

    def _imagined(self, run: "LoadedRun", step: int) -> imagining.Imagined:
        """Environments inside the world model, each of which starts from real frames."""
        experience = self.experience(run)
        rows = range(len(experience.observations))
        randoms = [generator(run.seed, IMAGINING, step, row) for row in rows]

        def real(row: int) -> np.ndarray:
            assert experience.replay
            return experience.replay.sample(row, 1, randoms[row])["before"][0]

        first = np.stack(list(map(real, rows)))
        return imagining.Imagined(run, self.world_for(run.model), first, randoms, real)

    def draw_batch(
        self, run: "LoadedRun", batch: Mapping[str, np.ndarray], step: int
    ) -> Mapping[str, Any]:
        experience = self.experience(run)
        assert experience.replay
        if experience.kept.get("round") != step // self.round_steps:
            self._play_a_round(run, step // self.round_steps)
        rows = len(experience.observations)
        randoms = (generator(run.seed, CHOOSING, step, row, 0) for row in range(rows))
        clips = [
            imagining.as_clips(experience.replay.sample(row, self.clips, x))
            for row, x in enumerate(randoms)
        ]
        drawn = {name: np.stack([x[name] for x in clips]) for name in _CLIP_ARRAYS}
        if step < self.warmup_steps:
            features = super().step_features(run.model)
            drawn |= {x.name: np.zeros((rows, *x.shape), x.dtype) for x in features}
        else:
            drawn |= self.minibatch(run, lambda: self._imagined(run, step), step)
        return drawn | self.figures(run)

    def _planned_values(
        self,
        run: "LoadedRun",
        observations: np.ndarray,
        action: int,
        randoms: Sequence[np.random.RandomState],
    ) -> np.ndarray:
        """What the world expects of an action and the policy's next ones, plus the last value."""
        world = imagining.Imagined(run, self.world_for(run.model), observations, randoms)
        actions = np.full(len(observations), action)
        total, weight = np.zeros(len(actions)), np.ones(len(actions))
        for _ in range(self.planning_steps):
            outcome = world.step(actions)
            total += weight * outcome.reward
            weight *= self.discount * ~outcome.terminated
            said = consult(run, world.observations, with_value=True)
            actions = said["outputs"].argmax(axis=1)
        return total + weight * said["value"]

    def act(
        self,
        run: "LoadedRun",
        observations: np.ndarray,
        randoms: Sequence[np.random.RandomState],
        temperature: float,
    ) -> np.ndarray:
        """With `planning_steps`, the action whose imagined future is best."""
        if not self.planning_steps:
            return super().act(run, observations, randoms, temperature)
        model: Any = run.model
        actions = range(model.environment.spaces.actions)
        values = [self._planned_values(run, observations, action, randoms) for action in actions]
        return drawn_actions({"outputs": np.transpose(values)}, randoms, temperature)

    # On the devices.

    def _world_figures(self, model: Any, batch: MaskedBatch, training: bool) -> dict[str, Any]:
        with scope(imagining.SCOPE):
            figures = self.world_for(model).loss(
                {x: folded(batch[x]) for x in _CLIP_ARRAYS}, training
            )
        return {name: by_environment(x, batch.mask) for name, x in figures.items()}

    def losses(
        self, model: Any, batch: MaskedBatch, random: RandomStream | None, frozen: Frozen
    ) -> dict[str, Loss]:
        """PPO's, which counts after `warmup_steps`, and the world's."""
        of_policy = super().losses(model, batch, random, frozen)
        has_begun = mtf.to_float(
            mtf.greater_equal(batch.mask.graph.inputs["step"], self.warmup_steps)
        )
        figures = self._world_figures(model, batch, training=True)
        loss, minimized = figures.pop("loss"), figures.pop("objective")
        return {
            "": replace(of_policy, minimized=of_policy.mean.value * has_begun),
            "world": Loss(loss, metrics=figures, minimized=minimized.value),
        }

    def metrics(self, model: Any, batch: MaskedBatch, frozen: Frozen) -> Metrics:
        """Also reads the weights that planning needs."""
        value = by_environment(model.value(folded(batch[OBSERVATION])), batch.mask)
        of_world = self._world_figures(model, batch, training=False)
        return {**of_world, "value": value, **super().metrics(model, batch, frozen)}
