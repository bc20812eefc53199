"""Noisy top-k gating (Shazeer et al., 2017)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.layers.linear import linear
from mtf_lib.moe import balance, slots
from mtf_lib.moe.choices import MAX_CHOICES, gather_chosen, nth_choice, one_hot, top_k_indices
from mtf_lib.moe.routing import Router, Routing, RoutingInput
from mtf_lib.system.settings import NonNegative, Settings, Whole

_LEAST_NOISE = 0.01


def _normal_cdf(z: mtf.Tensor) -> mtf.Tensor:
    """The probability that a standard normal number is below `z`."""
    return ops.elementwise(
        lambda part: tf.math.erfc(-part / math.sqrt(2)) / 2,
        z,
        gradient=lambda dy: [dy * mtf.exp(mtf.square(z) * -0.5) / math.sqrt(2 * math.pi)],
    )


def _unevenness(values: mtf.Tensor, request: RoutingInput) -> mtf.Tensor:
    """A balance loss: the squared coefficient of variation of the experts' totals of `values`.

    `values` is [..., experts], and is summed over all the tokens that are not padding.
    """
    totals = mtf.reduce_sum(ops.select(request.is_real, values, 0), output_shape=[request.experts])
    return balance.squared_variation(totals)


@dataclass(frozen=True, kw_only=True)
class NoisyTopK(Router, Settings):
    """Adds learned noise to the logits in training, and gates by a softmax over the `k` best.

    Attributes:
        k: The experts that each token chooses.
        importance_loss: The weight of a loss that evens out the experts' summed gates.
        load_loss: The same for the numbers of tokens that they can expect.
    """

    k: Annotated[int, Whole(most=MAX_CHOICES)] = 2
    importance_loss: NonNegative = 0.01
    load_loss: NonNegative = 0.01

    def expert_dimensions(self, count: int) -> Sequence[mtf.Dimension]:
        """The one dimension of `count` experts. Refuses fewer than the `k` that a token chooses."""
        self.check_choices("k", self.k, count)
        return super().expert_dimensions(count)

    def __call__(self, x: mtf.Tensor, request: RoutingInput) -> Routing:
        """Sends each token to the `k` experts with the highest logits, which are noisy in training.

        `x` is the tokens' features, [*groups, _group, d_model]. Two losses even out the experts'
        summed gates, and their chances of being chosen.
        """
        experts = request.experts
        random = request.context.random
        clean_logits = linear(x, "scores", [x.shape[-1]], [experts], gain=0)
        noise_logits = linear(x, "noise", [x.shape[-1]], [experts], gain=0)
        noise_stddev = mtf.softplus(noise_logits) + _LEAST_NOISE
        logits = clean_logits
        if random:
            logits += noise_stddev * random.normal("noise", logits.shape.dims)
        expert = top_k_indices(logits, self.k)
        choices = expert.shape[-1]
        gate = mtf.softmax(gather_chosen(logits, expert), choices)

        is_chosen = one_hot(expert, experts)
        losses = {"importance_loss": _unevenness(is_chosen * gate, request) * self.importance_loss}
        if self.k < experts.size:
            in_top_k = mtf.reduce_sum(is_chosen, reduced_dim=choices)
            margin = clean_logits - self._logit_to_beat(logits, in_top_k)
            chance_of_top_k = _normal_cdf(margin / noise_stddev)
            losses["load_loss"] = _unevenness(chance_of_top_k, request) * self.load_loss
        return Routing(
            expert=expert,
            gate=gate,
            slot=slots.assign_by_rank(expert, request.is_real, experts.size, request.capacity),
            capacity=request.capacity,
            probabilities=mtf.softmax(logits, experts),
            losses=losses,
            asked=float(self.k),
        )

    def _logit_to_beat(self, logits: mtf.Tensor, in_top_k: mtf.Tensor) -> mtf.Tensor:
        """For each expert, the k-th highest logit of the others, which it must beat to be chosen.

        Both arguments are [..., experts], and `in_top_k` is 1 for those chosen and 0 for the rest.
        """
        highest = gather_chosen(logits, top_k_indices(logits, self.k + 1))
        best_left_out = nth_choice(highest, self.k)
        worst_chosen = nth_choice(highest, self.k - 1)
        return in_top_k * best_left_out + (1 - in_top_k) * worst_chosen
