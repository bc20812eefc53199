"""Two Transformer encoders that learn which texts belong together."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.ops import indices
from mtf_lib.core.variables import Constant, weight
from mtf_lib.interfaces.loss import Loss, Mean
from mtf_lib.interfaces.objective import Objective
from mtf_lib.interfaces.predictions import Predictions
from mtf_lib.layers.stack import Stack
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.models.bases.pair_model import PairModel
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import InstanceOf

_EPSILON = 1e-6


@dataclass(frozen=True)
class _MatchWithinBatch(Objective):
    """A sigmoid loss on every input and target of a batch, of which only the pairs match."""

    compares_rows = True

    def losses(self, model: "Similarity", batch: Any, random: Any, frozen: Any) -> Loss:
        """Each input's loss over all the targets, and whether its own scores highest."""
        inputs, targets, report = model.vectors(batch, random)
        rows, _ = inputs.shape
        others = mtf.Dimension("_others", rows.size)
        logits = model.logits(
            mtf.einsum([inputs, mtf.replace_dimensions(targets, rows, others)], [rows, others])
        )
        is_real = mtf.greater(mtf.reduce_sum(batch["segment"], output_shape=[rows]), 0)
        counts = mtf.replace_dimensions(mtf.to_float(is_real), rows, others)
        is_own = mtf.one_hot(indices(inputs.mesh, rows), others)
        nats = mtf.reduce_sum(mtf.softplus(logits * (1 - is_own * 2)) * counts, reduced_dim=others)
        own = mtf.reduce_sum(logits * is_own, reduced_dim=others)
        rivals = mtf.to_float(mtf.greater_equal(logits, own)) * (1 - is_own) * counts
        better = mtf.reduce_sum(rivals, reduced_dim=others)
        accuracy = Mean.of(mtf.equal(better, 0), is_real)
        return Loss(Mean.of(nats, is_real), metrics={"accuracy": accuracy}, report=report)


@dataclass(frozen=True, kw_only=True)
class Similarity(PairModel):
    """Encodes a pair's input and its target apart, and judges them by the cosine of their means.

    A pair's score is the log-probability that its texts match. The stack needs positions of its
    own, such as rotary ones, and each of the two encoders has its own weights.
    """

    uses_batch_statistics = True

    encoder: Annotated[Stack, InstanceOf(Stack)]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label_smoothing or self.z_loss:
            raise UserError(
                "Similarity.label_smoothing and z_loss must be 0, since its loss has no softmax."
            )

    def _vector(self, name: str, ids: mtf.Tensor, forward: Pass) -> mtf.Tensor:
        """The direction of the mean of a text's hidden states."""
        x = forward.context.dropout(self.embed(ids), self.dropout_rate)
        hidden = forward.apply(name, self.encoder, x)
        total = mtf.reduce_sum(mtf.to_float(forward.masked(hidden)), reduced_dim=ids.shape[-1])
        square = mtf.reduce_sum(mtf.square(total), reduced_dim=total.shape[-1])
        return total * mtf.rsqrt(square + _EPSILON)

    def vectors(self, batch: Any, random: Any) -> tuple[mtf.Tensor, mtf.Tensor, Any]:
        """The unit vectors of the inputs and of the targets, and what the layers report."""
        forward = Pass.over(batch["source_segment"], random)
        inputs = self._vector("input_encoder", batch["source"], forward)
        over_targets = forward.with_segment(batch["segment"])
        targets = self._vector(
            "target_encoder", over_targets.masked(batch["targets"]), over_targets
        )
        return inputs, targets, forward.report

    def logits(self, cosines: mtf.Tensor) -> mtf.Tensor:
        """The log-odds of a match. They start low, since most of a batch's pairings are none."""
        log_scale = weight(cosines.mesh, "log_scale", [], Constant(math.log(10)))
        return cosines * mtf.exp(log_scale) + weight(cosines.mesh, "bias", [], Constant(-5))

    def default_objective(self) -> Objective:
        """It tells each pair from the other pairings of its batch."""
        return _MatchWithinBatch()

    def predict_targets(self, batch: Any, random: Any = None) -> Predictions:
        """For each pair, at its first target: no match, or a match, which is the right class."""
        inputs, targets, _ = self.vectors(batch, random)
        odds = self.logits(mtf.reduce_sum(inputs * targets, reduced_dim=inputs.shape[-1]))
        matches = mtf.ones_like(batch["targets"])
        logits = mtf.one_hot(matches, mtf.Dimension("labels", 2)) * odds
        is_first = mtf.logical_and(
            mtf.equal(batch["position"], 0), mtf.greater(batch["segment"], 0)
        )
        return Predictions.of(logits, matches, is_first)
