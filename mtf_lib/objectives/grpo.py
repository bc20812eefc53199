"""Group relative policy optimization (Shao et al., 2024)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.random import RandomStream
from mtf_lib.data.examples.prompts import PROMPTS, SIZES, PromptExamples
from mtf_lib.data.features import TEXT_FEATURES, UNSCORED, Example
from mtf_lib.data.rows import packed_batch
from mtf_lib.interfaces.loss import Loss, MaskedBatch, Mean
from mtf_lib.interfaces.objective import REFERENCE, Frozen, Objective
from mtf_lib.objectives import rewarding
from mtf_lib.objectives.post_training import check_language_model, predictions_without_noise
from mtf_lib.objectives.reward_functions import (
    Completion,
    Reward,
    find_function,
    reward_name,
    weighted_sum,
)
from mtf_lib.objectives.rewarding import REWARD_MODEL
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log
from mtf_lib.system.settings import Count, KnownAs, NonNegative, OneOf, Positive, Settings, Whole

if TYPE_CHECKING:
    from mtf_lib.jobs.loaded_run import LoadedRun

_LEAST_DEVIATION = 1e-4
# What is logged of each round, beside each reward of several.
_FIGURES = ("reward", "reward_deviation", "completion_length", "cut_completions")


def _deviation(rewards: np.ma.MaskedArray, axis: int | None) -> np.ndarray:
    """The sample standard deviation of the rewards that are known. It is 0 for fewer than two."""
    count = rewards.count(axis, keepdims=True)
    squares = np.square(rewards - rewards.mean(axis, keepdims=True)).filled(0)
    return np.sqrt(squares.sum(axis, keepdims=True) / np.maximum(count - 1, 1))


def _as_example(completion: Completion) -> Example:
    """A prompt's ids followed by those that were sampled, which alone count in the loss."""
    prompt = completion.prompt.ids
    unscored = np.full(len(prompt) - 1, UNSCORED)
    inputs = np.concatenate([prompt, completion.ids])[:-1]
    return {"inputs": inputs, "targets": np.concatenate([unscored, completion.ids])}


@dataclass(frozen=True, kw_only=True)
class GRPO(Settings, Objective):
    """Samples a group of completions for each prompt, and makes the better ones of each likelier.

    Each step samples afresh, so the ratio that PPO clips is always 1.

    Attributes:
        rewards: Functions, or their names as 'MODULE.FUNCTION'.
        reward_model: The folder of a run of `RewardModel`.
        reward_weights: One for each function, and then one for the reward model. By default 1.
        group_size: How many completions each prompt gets.
        max_new_tokens: The most tokens of one. None is half of `sequence_length`.
        temperature: That at which completions are sampled.
        reduction: The sum of the tokens' losses is divided by the batch's tokens ('dapo'), or by
            its completions times `max_new_tokens` ('dr_grpo'). 'grpo' averages each completion's
            own mean.
        scale_rewards: Advantages are divided by the deviation of the 'group', of the 'batch', or
            by 'none'.
        beta: The weight of the KL divergence from the reference. With 0 there is no reference.
        reference: Its model directory, if it is not the model that the run begins as.
    """

    on_policy = True
    evaluates_on_policy = True
    own_vocabularies = (REWARD_MODEL,)
    rate_times_width = 0.02

    rewards: Reward | Sequence[Reward] = ()
    reward_model: str | None = None
    reward_weights: Sequence[float] = ()
    group_size: Annotated[int, Whole(2)] = 8
    max_new_tokens: Annotated[Count, KnownAs("max_new_tokens")] | None = None
    temperature: Positive = 1.0
    reduction: Annotated[str, OneOf("dapo", "grpo", "dr_grpo")] = "dapo"
    scale_rewards: Annotated[str, OneOf("group", "batch", "none")] = "group"
    beta: NonNegative = 0.0
    reference: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for reward in self._functions:
            if not (isinstance(reward, str) or callable(reward)):
                raise UserError(f"GRPO.rewards takes functions or their names, not {reward!r}.")
        count = len(self._reward_names)
        weights = self.reward_weights
        are_numbers = isinstance(weights, list | tuple) and all(
            isinstance(x, Real) for x in weights
        )
        if not (are_numbers and len(weights) in (0, count)):
            raise UserError(
                f"GRPO.reward_weights takes a list of {count} numbers, not {weights!r}."
            )

    @property
    def _functions(self) -> list[Reward]:
        """The reward functions or their names, always as a list."""
        return list(self.rewards) if isinstance(self.rewards, list | tuple) else [self.rewards]  # type: ignore[list-item]

    @property
    def _reward_names(self) -> list[str]:
        """What the logs call each reward. Functions of one name are numbered."""
        names = [*map(reward_name, self._functions), *["model"] * bool(self.reward_model)]
        numbered = (f"{x}_{n}" if names.count(x) > 1 else x for n, x in enumerate(names, 1))
        return [f"rewards.{name}" for name in numbered]

    @property
    def _logged(self) -> list[str]:
        """The names of the figures that each completion has for the logs."""
        return [*_FIGURES, *(self._reward_names if len(self._reward_names) > 1 else ())]

    @property
    def uses_reference(self) -> bool:  # type: ignore[override]
        """Whether there is a KL term."""
        return self.beta > 0

    @property
    def frozen_models(self) -> Mapping[str, Any]:  # type: ignore[override]
        """The reference and the reward model, as far as they are named and used."""
        named = {REFERENCE: self.beta and self.reference, REWARD_MODEL: self.reward_model}
        return {name: folder for name, folder in named.items() if folder}

    @property
    def extra_inputs(self) -> Mapping[str, tuple[Any, str]]:  # type: ignore[override]
        """Each completion's advantage, its weight under the reduction, and figures to log."""
        return dict.fromkeys(["advantage", "weight", *self._logged], ([], "float32"))

    def examples(self, model: Any) -> PromptExamples:
        """It reads prompts."""
        check_language_model(self, model)
        return PromptExamples(self.group_size, self.max_new_tokens)

    def prepare(self, run: "LoadedRun", batch_size: int) -> None:
        """Refuses rewards that cannot be found, and a batch that would part a group."""
        if not self._reward_names:
            raise UserError("GRPO needs a --reward: MODULE.FUNCTION, or a reward model's folder.")
        if batch_size % self.group_size:
            raise UserError(
                f"batch_size counts completions, so it must be a multiple of GRPO.group_size. They "
                f"are {batch_size} and {self.group_size}."
            )
        for reward in self._functions:
            find_function(reward)
        if self.reward_model:
            rewarding.check_reward_model(run)

    # On the host: from prompts to a batch.

    def _figures(
        self, run: "LoadedRun", completions: Sequence[Completion], sizes: np.ndarray, step: int
    ) -> dict[str, np.ndarray]:
        """Each completion's rewards and length. `sizes` bound a prompt and a completion."""
        by_source = rewarding.function_rewards(run, self._functions, completions, step)
        if self.reward_model:
            by_source.append(rewarding.model_rewards(run, completions, int(sizes.sum())))
        rewards = np.array(by_source, np.float64)
        lengths = np.array([len(x.ids) for x in completions])
        is_ended = np.array([x.ids[-1] in run.vocabulary.end_ids for x in completions])
        figures = {
            "reward": weighted_sum(rewards, self.reward_weights or [1] * len(rewards)),
            "completion_length": lengths,
            "cut_completions": (lengths == sizes[1]) & ~is_ended,
        }
        return figures | (
            dict(zip(self._reward_names, rewards, strict=True)) if len(rewards) > 1 else {}
        )

    def _advantages(self, rewards: np.ndarray) -> dict[str, np.ndarray]:
        """How much better each completion is than its group. One with no reward gets 0."""
        groups = np.ma.masked_invalid(rewards.reshape(-1, self.group_size))
        advantages = (groups - groups.mean(axis=1, keepdims=True)).filled(0)
        if self.scale_rewards != "none":
            axis = 1 if self.scale_rewards == "group" else None
            advantages /= _deviation(groups, axis) + _LEAST_DEVIATION
        deviations = np.repeat(_deviation(groups, axis=1), self.group_size)
        return {"advantage": advantages.ravel(), "reward_deviation": deviations}

    def _weights(self, lengths: np.ndarray, limit: int) -> np.ndarray:
        """For each completion, the weight that turns a mean over all tokens into the reduction."""
        divisor = {"dapo": lengths.mean(), "grpo": lengths, "dr_grpo": limit}[self.reduction]
        return np.broadcast_to(lengths.mean() / divisor, lengths.shape)

    def draw_batch(
        self, run: "LoadedRun", batch: Mapping[str, np.ndarray], step: int
    ) -> Mapping[str, Any]:
        """Samples a completion for each row's prompt, and works out its advantage."""
        rows = len(batch[PROMPTS])
        completions = rewarding.sample_completions(run, batch, self.temperature, step * rows)
        figures = self._figures(run, completions, batch[SIZES], step)
        unrewarded = int(np.isnan(figures["reward"]).sum())
        if unrewarded:
            log.warning("Step %d: every reward is None for %d completion(s).", step + 1, unrewarded)
        figures |= self._advantages(figures["reward"])
        figures["weight"] = self._weights(figures["completion_length"], batch[SIZES][1])
        lengths = dict.fromkeys(TEXT_FEATURES, run.microbatch.sequence_length)
        texts = packed_batch(
            lengths, rows, {n: [_as_example(x)] for n, x in enumerate(completions)}
        )
        samples = [
            {"prompt": x.prompt.value, "completion": x.text, "reward": float(reward)}
            for x, reward in zip(completions[: self.group_size], figures["reward"], strict=False)
        ]
        return {
            **texts,
            **{k: x.astype(np.float32) for k, x in figures.items()},
            "samples": samples,
        }

    def held_out_figures(
        self, run: "LoadedRun", batch: Mapping[str, np.ndarray]
    ) -> Mapping[str, np.ndarray]:
        """The rewards of each prompt's greedy completion. The loss is minus the reward."""
        completions = rewarding.sample_completions(run, batch, temperature=0, first_number=0)
        figures = self._figures(run, completions, batch[SIZES], run.step)
        return {"loss": -figures["reward"], **figures}

    # On the devices.

    def losses(
        self, model: Any, batch: MaskedBatch, random: RandomStream | None, frozen: Frozen
    ) -> Loss:
        """Each sampled token's `-ratio * advantage`, plus any KL term, under the reduction."""
        predictions = predictions_without_noise(model, batch, training=True)
        now, entropy = predictions.at_temperature(self.temperature)
        # Its value is 1, and its gradient that of the log-probability.
        ratio = mtf.exp(now - mtf.stop_gradient(now))
        token_losses = -ratio * batch["advantage"]
        metrics = {"entropy": Mean.of(entropy, batch.mask)}
        if self.beta:
            with frozen[REFERENCE] as reference:
                before, _ = reference.predict_targets(batch).at_temperature(self.temperature)
            gap = mtf.stop_gradient(before) - now
            divergence = mtf.exp(gap) - gap - 1
            # With the ratio, the gradient also allows for the samples' being the model's own.
            token_losses += ratio * divergence * self.beta
            metrics["kl"] = Mean.of(divergence, batch.mask)
        for name in self._logged:
            is_known = ops.elementwise(tf.math.is_finite, batch[name], dtype=tf.bool)
            metrics[name] = Mean.of(batch[name], is_known)
        return Loss(Mean.of(token_losses * batch["weight"], batch.mask), metrics=metrics)
