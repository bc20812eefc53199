"""Noisy top-k gating (Shazeer et al., 2017)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.layers.linear import linear
from mtf_lib.moe import balance, slots
from mtf_lib.moe.routing import MAX_CHOICES, Router, Routing, RoutingInput
from mtf_lib.system.checks import check_count, check_number

_LEAST_NOISE = 0.01


def _normal_cdf(z: mtf.Tensor) -> mtf.Tensor:
    return ops.elementwise(
        lambda part: tf.math.erfc(-part / math.sqrt(2)) / 2,
        z,
        gradient=lambda dy: [dy * mtf.exp(mtf.square(z) * -0.5) / math.sqrt(2 * math.pi)],
    )


@dataclass(frozen=True, kw_only=True)
class NoisyTopK(Router):
    """Learned noise on the logits in training, and a softmax over the `k` best.

    Attributes:
        importance_loss: The weight of a loss that evens out the experts' summed gates.
        load_loss: The same for the numbers of tokens that they can expect.
    """

    k: int = 2
    importance_loss: float = 0.01
    load_loss: float = 0.01

    def __post_init__(self) -> None:
        check_count("NoisyTopK.k", self.k, most=MAX_CHOICES)
        check_number("NoisyTopK.importance_loss", self.importance_loss)
        check_number("NoisyTopK.load_loss", self.load_loss)

    def expert_dimensions(self, count: int) -> Sequence[mtf.Dimension]:
        self.check_choices("k", self.k, count)
        return super().expert_dimensions(count)

    def __call__(self, x: mtf.Tensor, request: RoutingInput) -> Routing:
        experts, real, random = request.experts, request.real, request.context.random
        clean, raw = (
            linear(x, name, [x.shape[-1]], [experts], gain=0) for name in ("scores", "noise")
        )
        spread = mtf.softplus(raw) + _LEAST_NOISE
        logits = clean + spread * random.normal("noise", clean.shape.dims) if random else clean
        expert = slots.best(logits, self.k)
        gate = mtf.softmax(slots.chosen(logits, expert), expert.shape[-1])

        def unevenness(values: mtf.Tensor) -> mtf.Tensor:
            totals = mtf.reduce_sum(ops.select(real, values, 0), output_shape=[experts])
            return balance.squared_variation(totals)

        is_chosen = slots.indicator(expert, experts)
        losses = {"importance_loss": unevenness(is_chosen * gate) * self.importance_loss}
        if self.k < experts.size:
            # To stay among the best, an expert must beat the k-th best of the others.
            leaders = slots.chosen(logits, slots.best(logits, self.k + 1))
            inside = mtf.reduce_sum(is_chosen, reduced_dim=expert.shape[-1])
            bar = inside * slots.nth(leaders, self.k) + (1 - inside) * slots.nth(
                leaders, self.k - 1
            )
            losses["load_loss"] = unevenness(_normal_cdf((clean - bar) / spread)) * self.load_loss
        slot = slots.rank_by_rank(expert, real, experts.size, request.capacity)
        return Routing(
            expert,
            gate,
            slot,
            request.capacity,
            mtf.softmax(logits, experts),
            losses,
            asked=float(self.k),
        )
