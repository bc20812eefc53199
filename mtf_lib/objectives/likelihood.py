"""Maximum likelihood of the targets, which models of text are trained by."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.random import RandomStream
from mtf_lib.data.examples.text import sum_by_example
from mtf_lib.interfaces.loss import Loss, MaskedBatch, Mean
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.interfaces.objective import Frozen, Objective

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

    def metrics(self, model: TokenModel, batch: MaskedBatch, frozen: Frozen) -> Mapping[str, Mean]:
        """The loss, and the shares of tokens and of whole examples that are predicted right.

        `frozen` holds other runs' models, such as a teacher, and is not needed here.
        """
        nats, rank = model.predict_targets(batch).scores()
        is_right = mtf.equal(rank, 0)
        targets = sum_by_example(mtf.to_int32(batch.mask), batch["segment"])
        mistakes = sum_by_example(mtf.to_int32(mtf.greater(rank, 0)), batch["segment"])
        return {
            "loss": Mean.of(nats, batch.mask),
            "accuracy": _share(is_right, batch.mask),
            "top_5_accuracy": _share(mtf.less(rank, 5), batch.mask),
            "sequence_accuracy": _share(mtf.equal(mistakes, 0), mtf.greater(targets, 0)),
        }

    def derived_metrics(self, model: TokenModel, means: Mapping[str, float]) -> Mapping[str, float]:
        """The perplexity, from the mean loss over all the data. Infinite if it would overflow."""
        loss = means["loss"]
        return {"perplexity": math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)}
