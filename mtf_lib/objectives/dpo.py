"""Direct preference optimization (Rafailov et al., 2023)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.random import RandomStream
from mtf_lib.data.examples.preferences import PreferenceExamples, as_one_batch, chosen_and_rejected
from mtf_lib.data.examples.text import sum_by_example
from mtf_lib.interfaces.loss import Loss, MaskedBatch, Mean
from mtf_lib.interfaces.objective import REFERENCE, Frozen, Objective
from mtf_lib.objectives.post_training import (
    check_language_model,
    predictions_without_noise,
    softplus,
)
from mtf_lib.system.settings import OneOf, Positive, Settings

# A margin below this many nats is rounding, as all are when the model is still its reference.
_TIE = 1e-3


@dataclass(frozen=True, kw_only=True)
class DPO(Settings, Objective):
    """Makes the chosen completions likelier than the rejected ones, relative to a reference model.

    A completion's gain is its log-probability under the model, less that under the reference. A
    preference's margin is the chosen completion's gain, less the rejected one's.

    Attributes:
        beta: The higher it is, the closer the model stays to the reference.
        loss: 'sigmoid' is `-log sigmoid(beta * margin)`, and 'hinge' `max(0, 1 - beta * margin)`.
            'ipo' takes the gains per token, and is `(margin - 1 / (2 * beta)) ** 2`.
        reference: Its model directory, if it is not the model that the run begins as.
    """

    uses_reference = True
    rate_times_width = 0.01

    beta: Positive = 0.1
    loss: Annotated[str, OneOf("sigmoid", "hinge", "ipo")] = "sigmoid"
    reference: str | None = None

    @property
    def frozen_models(self) -> Mapping[str, Any]:  # type: ignore[override]
        """The reference, if one is named."""
        return {REFERENCE: self.reference} if self.reference else {}

    def examples(self, model: Any) -> PreferenceExamples:
        """It reads preferences."""
        check_language_model(self, model)
        return PreferenceExamples()

    def _loss_of(self, gains: mtf.Tensor, lengths: mtf.Tensor) -> mtf.Tensor:
        """Each preference's loss, from the gain and the number of tokens of each completion."""
        if self.loss == "ipo":
            gains /= mtf.maximum(lengths, 1.0)
        chosen, rejected = chosen_and_rejected(gains)
        margin = chosen - rejected
        if self.loss == "ipo":
            return mtf.square(margin - 1 / (2 * self.beta))
        if self.loss == "hinge":
            return mtf.relu(1 - margin * self.beta)
        return softplus(margin * -self.beta)

    def losses(
        self, model: Any, batch: MaskedBatch, random: RandomStream | None, frozen: Frozen
    ) -> Loss:
        """The mean loss of a batch's preferences, and how many of them the model has right."""
        both = as_one_batch(batch)
        with frozen[REFERENCE] as reference:
            before = mtf.stop_gradient(reference.predict_targets(both).log_probabilities())
        predictions = predictions_without_noise(model, both, training=random is not None)
        now = predictions.log_probabilities()
        gains = sum_by_example(now - before, both["segment"])
        lengths = sum_by_example(mtf.to_float(predictions.mask), both["segment"])

        is_real = mtf.greater(chosen_and_rejected(lengths)[0], 0)
        chosen, rejected = chosen_and_rejected(gains * self.beta)
        likelihoods = chosen_and_rejected(sum_by_example(now, both["segment"]))
        figures = {
            "accuracy": mtf.greater(chosen - rejected, _TIE * self.beta),
            "likelihood_accuracy": mtf.greater(*likelihoods),
            "margin": chosen - rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        metrics = {name: Mean.of(values, is_real) for name, values in figures.items()}
        return Loss(Mean.of(self._loss_of(gains, lengths), is_real), metrics=metrics)
