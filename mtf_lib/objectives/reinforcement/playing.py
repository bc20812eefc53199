"""What the objectives of play share: acting, evaluating, and the state that a resume needs."""

import functools
import hashlib
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.data.environments.episodes import Arena, Episode, Outcome, State, generator
from mtf_lib.data.environments.replay import Replay
from mtf_lib.data.environments.settings import OBSERVATION
from mtf_lib.data.examples.episodes import EPISODE, EpisodeExamples
from mtf_lib.data.features import REAL, Feature
from mtf_lib.interfaces.loss import MaskedBatch, Mean
from mtf_lib.interfaces.objective import Frozen, Metrics, Objective
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log
from mtf_lib.system.settings import Settings, Share

if TYPE_CHECKING:
    from mtf_lib.jobs.loaded_run import LoadedRun

# After the seed, one of these begins the key of each random draw.
TRAINING_EPISODES, HELD_OUT_EPISODES, NEW_EPISODES, ACTING, CHOOSING, IMAGINING = range(6)
_FIGURES = ("reward", "environment_steps")


def folded(x: mtf.Tensor) -> mtf.Tensor:
    """From [batch, steps, ...] to a batch with a row for each step."""
    batch, steps, *rest = x.shape
    return mtf.reshape(x, [mtf.Dimension(batch.name, batch.size * steps.size), *rest])


def by_environment(x: mtf.Tensor, mask: mtf.Tensor) -> Mean:
    """The mean of a figure of each row of a folded batch."""
    (batch,) = mask.shape
    return Mean.of(
        mtf.reshape(x, [batch, mtf.Dimension("_time", x.shape.size // batch.size)]), mask
    )


def _action_outputs(model: Any, batch: Mapping[str, mtf.Tensor]) -> dict[str, mtf.Tensor]:
    outputs = model.action_outputs(batch[OBSERVATION])
    if not model.environment.spaces.are_continuous:
        return {"outputs": outputs}
    return {
        "outputs": outputs,
        "log_stddev": mtf.broadcast(model.log_stddev(outputs), outputs.shape),
    }


def _with_value(model: Any, batch: Mapping[str, mtf.Tensor]) -> dict[str, mtf.Tensor]:
    return _action_outputs(model, batch) | {"value": model.value(batch[OBSERVATION])}


def consult(run: "LoadedRun", observations: np.ndarray, with_value: bool = False) -> State:
    """The policy's `outputs` for some observations, any `log_stddev`, and perhaps their `value`."""
    model: Any = run.model
    fn = _with_value if with_value else _action_outputs
    bound = run.built_once(fn, lambda: functools.partial(fn, model))
    return run.computed(bound, [model.environment.spaces.observation], {OBSERVATION: observations})


def drawn_actions(
    said: State, randoms: Sequence[np.random.RandomState], temperature: float
) -> np.ndarray:
    """An action for each row of what `consult` has `said`, with noise from that row's generator."""
    outputs = said["outputs"]
    if "log_stddev" in said:
        noise = np.stack([x.normal(size=outputs.shape[1]) for x in randoms])
        return (outputs + temperature * np.exp(said["log_stddev"]) * noise).astype(np.float32)
    noise = np.stack([x.gumbel(size=outputs.shape[1]) for x in randoms])
    return np.argmax(outputs + temperature * noise, axis=1)


@dataclass
class Experience:
    """All that training has played, and still needs.

    Attributes:
        kept: An objective's own arrays, such as its rollout.
    """

    arena: Arena
    replay: Replay | None
    kept: State = field(default_factory=dict)

    def step(self, actions: np.ndarray) -> Outcome:
        """Takes an action in each environment, and remembers it if there is a replay."""
        outcome = self.arena.step(actions)
        if self.replay:
            self.replay.add(actions, outcome, self.arena.observations)
        return outcome

    @property
    def observations(self) -> np.ndarray:
        """What each environment shows now."""
        return self.arena.observations


@dataclass(frozen=True, kw_only=True)
class Playing(Settings, Objective):
    """The base of the objectives whose batch has one environment in each row.

    Attributes:
        discount: A reward counts this much less for each step that it is later.
    """

    stays_with_the_model = True
    on_policy = True
    evaluates_on_policy = True

    discount: Share = 0.99

    @property
    def evaluates_as_usual(self) -> bool:
        return False

    @property
    def replay_capacity(self) -> int:
        """How many frames training remembers."""
        return 0

    @abstractmethod
    def step_features(self, model: Any) -> list[Feature]:
        """The arrays that a step takes of each environment."""

    def examples(self, model: Any) -> EpisodeExamples:
        if model.example_format.medium != "episodes":
            raise UserError(
                f"{type(self).__name__} trains a Policy, such as that of "
                f"models/feed_forward_categorical_policy.gin, and not a {type(model).__name__}."
            )
        figures = (Feature(name, (), "float32") for name in _FIGURES)
        return replace(model.example_format, arrays=(*self.step_features(model), *figures))

    def logged(self, batch: MaskedBatch) -> dict[str, Mean]:
        """The mean score of the environments' last episodes, and their steps so far."""
        has_score = ops.elementwise(tf.math.is_finite, batch["reward"], dtype=tf.bool)
        steps = Mean.of(batch["environment_steps"], batch.mask)
        return {"reward": Mean.of(batch["reward"], has_score), "environment_steps": steps}

    def metrics(self, model: Any, batch: MaskedBatch, frozen: Frozen) -> Metrics:
        """Reads the weights that acting needs, which is how they are found. Evaluation plays."""
        outputs = _action_outputs(model, {OBSERVATION: folded(batch[OBSERVATION])})
        return {"loss": by_environment(mtf.add_n(list(outputs.values())), batch.mask)}

    # Training's environments.

    def prepare(self, run: "LoadedRun", batch_size: int) -> None:
        """Makes the environments."""
        model: Any = run.model

        def begin() -> Experience:
            arena = Arena(model.environment, batch_size, (run.seed, TRAINING_EPISODES))
            capacity = self.replay_capacity
            return Experience(arena, Replay(arena.observations, capacity) if capacity else None)

        run.built_once(Experience, begin)

    def experience(self, run: "LoadedRun") -> Experience:
        """That which `prepare` has begun."""
        return run.built_once(Experience, lambda: None)  # type: ignore[return-value]

    def figures(self, run: "LoadedRun") -> State:
        """The arrays of a batch that mark its rows as real, or are only logged."""
        arena = self.experience(run).arena
        rows = len(arena.last_scores)
        steps = np.full(rows, arena.steps * rows)
        return {REAL: np.ones(rows, bool), "reward": arena.last_scores, "environment_steps": steps}

    def check_hosts_agree(self, run: "LoadedRun") -> None:
        """Every host plays all the environments, so those must do the same on each."""
        digest = hashlib.sha256(self.experience(run).observations.tobytes()).hexdigest()
        run.runner.hosts.check_alike({"episodes, which must follow from their seeds": digest})

    def _identity(self, run: "LoadedRun") -> str:
        """The settings without which a saved state makes no sense."""
        model: Any = run.model
        environment = replace(model.environment, eval_episodes=0)
        rows = len(self.experience(run).arena.last_scores)
        text = repr((type(self).__name__, environment, rows, run.seed, self.replay_capacity))
        return re.sub(r" at 0x[0-9a-fA-F]+", "", text)  # An argument's address changes.

    def saved_state(self, run: "LoadedRun") -> State:
        experience = self.experience(run)
        parts = {"arena": experience.arena.state(), "kept": experience.kept}
        parts |= {"replay": experience.replay.state()} if experience.replay else {}
        arrays = {f"{part}.{name}": x for part, held in parts.items() for name, x in held.items()}
        return arrays | {"identity": np.asarray(self._identity(run))}

    def restore_state(self, run: "LoadedRun", state: Mapping[str, np.ndarray]) -> None:
        if str(state.get("identity")) != self._identity(run):
            log.warning(
                "The objective, environment, batch_size, seed or replay_size is new, so play "
                "begins afresh."
            )
            return

        def part(prefix: str) -> State:
            return {k.removeprefix(prefix): x for k, x in state.items() if k.startswith(prefix)}

        experience = self.experience(run)
        experience.kept = part("kept.")
        lost = experience.arena.restore(part("arena."))
        if experience.replay:
            experience.replay.restore(part("replay."))
            for row in lost:
                experience.replay.begin_episode(row, experience.observations[row])

    # Whole episodes.

    def act(
        self,
        run: "LoadedRun",
        observations: np.ndarray,
        randoms: Sequence[np.random.RandomState],
        temperature: float,
    ) -> np.ndarray:
        """An action for each observation. At the temperature 0 it is the best."""
        return drawn_actions(consult(run, observations), randoms, temperature)

    def play(
        self,
        run: "LoadedRun",
        episodes: Sequence[Episode],
        numbers: Sequence[int],
        temperature: float = 0,
        watch: Callable[[Episode], None] = lambda _: None,
        kind: int = NEW_EPISODES,
    ) -> None:
        """Plays the episodes of some `numbers` to their end, side by side.

        `watch` is given each at its start, and after each of its steps.
        """
        randoms = [generator(run.seed, ACTING, kind, number) for number in numbers]
        for episode, number in zip(episodes, numbers, strict=True):
            episode.begin(run.seed, kind, number)
            watch(episode)
        while not all(episode.is_over for episode in episodes):
            observations = np.stack([episode.observation for episode in episodes])
            actions = self.act(run, observations, randoms, temperature)
            for episode, action in zip(episodes, actions, strict=True):
                if not episode.is_over:
                    episode.step(action)
                    watch(episode)

    def held_out_figures(
        self, run: "LoadedRun", batch: Mapping[str, np.ndarray]
    ) -> Mapping[str, np.ndarray]:
        """The score of each episode under the best actions. The loss is minus that."""
        model: Any = run.model
        numbers = batch[EPISODE].tolist()
        episodes = [
            run.built_once((Episode, row), lambda: Episode(model.environment))
            for row in range(len(numbers))
        ]
        self.play(run, episodes, numbers, kind=HELD_OUT_EPISODES)
        scores = np.array([episode.score for episode in episodes])
        lengths = np.array([len(episode.actions) for episode in episodes])
        return {"loss": -scores, "reward": scores, "episode_length": lengths}
