"""Training a language model to give a text a reward, from preferences (Bradley and Terry, 1952)."""

from dataclasses import dataclass
from typing import Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream
from mtf_lib.core.rows import gather_rows
from mtf_lib.data.examples.preferences import PreferenceExamples, as_one_batch, chosen_and_rejected
from mtf_lib.data.examples.text import sum_by_example
from mtf_lib.interfaces.loss import Loss, MaskedBatch, Mean
from mtf_lib.interfaces.objective import Frozen, Objective
from mtf_lib.layers.context import Context
from mtf_lib.layers.linear import linear
from mtf_lib.objectives.post_training import check_language_model, softplus
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import NonNegative, Settings

# The name of the weights that map a hidden state to a reward.
HEAD = "reward"


def _lengths(batch: Batch) -> mtf.Tensor:
    """[batch, _examples]: the number of tokens of each text in packed rows."""
    return sum_by_example(mtf.to_int32(mtf.greater(batch["segment"], 0)), batch["segment"])


def text_rewards(model: Any, batch: Batch) -> mtf.Tensor:
    """[batch, _examples]: the reward of each text in packed rows, from its last hidden state."""
    context = Context.of_rows(batch["segment"], batch["position"])
    hidden = model.hidden_states(batch["inputs"], context).value
    single = mtf.Dimension("_reward", 1)
    with hidden.graph.declaring(is_head=True):
        at_each_token = linear(mtf.to_float(hidden), HEAD, [hidden.shape[-1]], [single], gain=0.1)
    lengths = _lengths(batch)
    own_length = gather_rows(lengths, lengths.shape[-1], batch["segment"] - 1)
    is_last = mtf.equal(batch["position"] + 1, own_length)
    at_last_token = ops.select(is_last, mtf.reduce_sum(at_each_token, reduced_dim=single), 0)
    return sum_by_example(at_last_token, batch["segment"])


@dataclass(frozen=True, kw_only=True)
class RewardModel(Settings, Objective):
    """Minimizes `-log sigmoid(chosen text's reward - rejected text's reward)`.

    Attributes:
        centering: The weight of a further term, `(sum of the two rewards) ** 2`.
    """

    rate_times_width = 0.08

    centering: NonNegative = 0.0

    def examples(self, model: Any) -> PreferenceExamples:
        """It reads preferences."""
        check_language_model(self, model)
        if not hasattr(model, "hidden_states"):
            raise UserError(f"A reward model needs {type(model).__name__}.hidden_states.")
        return PreferenceExamples()

    def losses(
        self, model: Any, batch: MaskedBatch, random: RandomStream | None, frozen: Frozen
    ) -> Loss:
        """The mean loss of a batch's preferences, and how many of them the model has right."""
        chosen, rejected = chosen_and_rejected(text_rewards(model, as_one_batch(batch)))
        is_real = mtf.greater(_lengths(batch), 0)
        loss = softplus(rejected - chosen)
        if self.centering:
            loss += mtf.square(chosen + rejected) * self.centering
        figures = {
            "accuracy": mtf.greater(chosen, rejected),
            "margin": chosen - rejected,
            "reward": (chosen + rejected) / 2,
        }
        metrics = {name: Mean.of(values, is_real) for name, values in figures.items()}
        return Loss(Mean.of(loss, is_real), metrics=metrics)
