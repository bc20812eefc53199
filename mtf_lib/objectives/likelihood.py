"""Maximum likelihood of the targets, which models of text are trained by."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.random import RandomStream
from mtf_lib.data.examples.text import sum_by_example
from mtf_lib.interfaces.loss import Loss, MaskedBatch, Mean
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.interfaces.objective import Frozen, Metrics, Objective
from mtf_lib.interfaces.predictions import Predictions

# Past this, `exp` overflows.
_LARGEST_EXPONENT = 700


def _share(events: mtf.Tensor, among: mtf.Tensor) -> Mean:
    """The share of `among` for which `events` is true, counted in exact integers."""
    hits = mtf.logical_and(events, among)
    return Mean(mtf.reduce_sum(mtf.to_int32(hits)), mtf.reduce_sum(mtf.to_int32(among)))


@dataclass(frozen=True)
class Likelihood(Objective):
    """Minimizes the cross-entropy of each target, averaged over the tokens."""

    def losses(
        self, model: TokenModel, batch: MaskedBatch, random: RandomStream | None, frozen: Frozen
    ) -> Loss:
        """The mean cross-entropy of a batch's targets. `random` is None in evaluation.

        `frozen` holds other runs' models, such as a teacher, and is not needed here.
        """
        return model.predict_targets(batch, random).cross_entropy()

    def metrics(self, model: TokenModel, batch: MaskedBatch, frozen: Frozen) -> Metrics:
        """The loss, and the shares of tokens and of whole examples that are predicted right.

        `frozen` holds other runs' models, such as a teacher, and is not needed here.
        """
        return self._metrics_of(model.predict_targets(batch), batch)

    def _metrics_of(self, predictions: Predictions, batch: MaskedBatch) -> Metrics:
        """The loss and the accuracies of a model's `predictions` for the targets of `batch`."""
        nats, rank = predictions.scores()
        mask = predictions.mask
        targets = sum_by_example(mtf.to_int32(mask), batch["segment"])
        mistakes = sum_by_example(mtf.to_int32(mtf.greater(rank, 0)), batch["segment"])
        return {
            "loss": Mean.of(nats, mask),
            "accuracy": _share(mtf.equal(rank, 0), mask),
            "top_5_accuracy": _share(mtf.less(rank, 5), mask),
            "sequence_accuracy": _share(mtf.equal(mistakes, 0), mtf.greater(targets, 0)),
        }

    def derived_metrics(self, model: TokenModel, means: Mapping[str, Any]) -> Mapping[str, float]:
        """The perplexity, from the mean loss over all the data. Infinite if it would overflow."""
        loss = means["loss"]
        return {"perplexity": math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)}
