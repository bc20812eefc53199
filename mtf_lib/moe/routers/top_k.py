"""Top-2 (Lepikhin et al., 2020), and its extension to any number of choices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.moe import balance, slots
from mtf_lib.moe.choices import MAX_CHOICES, count_choices, nth_choice, one_hot
from mtf_lib.moe.routers.scored import Ranking, ScoredRouter
from mtf_lib.moe.routing import Routing, RoutingInput
from mtf_lib.system.settings import NonNegative, OneOf, Positive, Whole


def _second_choice_balance(ranking: Ranking, request: RoutingInput) -> mtf.Tensor:
    """The load-balancing loss of the tokens' second choices of expert.

    Each token's first choice is taken out of its probabilities, and the rest are renormalized.
    """
    is_first = one_hot(nth_choice(ranking.expert, 0), request.experts)
    probabilities = balance.divide_by_sum(ranking.probabilities * (1 - is_first))
    second = nth_choice(ranking.expert, 1)
    return balance.balance_loss(
        probabilities, second, request.is_real, request.group, request.pieces
    )


@dataclass(frozen=True, kw_only=True)
class TopK(ScoredRouter):
    """Sends each token to its `k` best experts, with their scores as the gates.

    Attributes:
        k: The experts that each token chooses.
        policy: Which choices after the first are made: 'all', 'none', those with a gate above
            the 'threshold', or at 'random' with probability gate / threshold. Outside training,
            'random' makes them all.
        threshold: Under the policies 'random' and 'threshold', a later choice with a gate above
            this is always kept.
        balance_second_choices: Add half of their balance loss, as `second_place_loss`.
        in_token_order: By default all first choices queue before any second, so a later token
            can take the slot of an earlier one's second choice. This rules that out.
        normalize: Whether a token's gates add up to 1. By default they do if `k` is above 1.
        gate_scale: Multiplies the gates after that.
    """

    k: Annotated[int, Whole(most=MAX_CHOICES)] = 2
    policy: Annotated[str, OneOf("all", "none", "threshold", "random")] = "random"
    threshold: NonNegative = 0.2
    balance_second_choices: bool = False
    in_token_order: bool = False
    normalize: bool | None = None
    gate_scale: Positive = 1.0

    @property
    def uses_batch_statistics(self) -> bool:
        """The loss of second choices is a mean over the groups that the routing gives any."""
        return super().uses_batch_statistics or self.balance_second_choices

    @property
    def normalizes(self) -> bool:
        """Whether a token's gates are scaled to add up to 1, by `normalize` or by default."""
        return self.k > 1 if self.normalize is None else self.normalize

    def expert_dimensions(self, count: int) -> Sequence[mtf.Dimension]:
        """The one dimension of `count` experts. Refuses fewer than the `k` that a token chooses."""
        self.check_choices("k", self.k, count)
        return super().expert_dimensions(count)

    def passes_policy(self, gate: mtf.Tensor, request: RoutingInput) -> mtf.Tensor:
        """Whether to send a token to an expert after its first, given that expert's `gate`.

        'threshold' keeps gates above `threshold`. 'random' keeps each with probability
        `gate / threshold` in training, and all otherwise. 'all' and 'none' ignore the gate.
        """
        random = request.context.random
        if self.policy == "random" and random:
            return mtf.less(random.uniform("policy", gate.shape.dims) * self.threshold, gate)
        if self.policy == "threshold":
            return mtf.greater(gate, self.threshold)
        # No gate is above infinity, and every gate is above -1.
        return mtf.greater(gate, float("inf") if self.policy == "none" else -1.0)

    def assign_slots(
        self, expert: mtf.Tensor, wanted: mtf.Tensor, num_experts: int, capacity: int | None
    ) -> mtf.Tensor:
        """Each `wanted` choice's slot in its expert's buffer, or NO_SLOT if that is full.

        All first choices queue before any second one, unless `in_token_order` is set.
        """
        if self.in_token_order:
            return slots.assign_by_token(expert, wanted, num_experts, capacity)
        return slots.assign_by_rank(expert, wanted, num_experts, capacity)

    def __call__(self, x: mtf.Tensor, request: RoutingInput) -> Routing:
        """Sends each token to its best expert, and to the next `k - 1` if `policy` allows.

        `x` is the tokens' features, [*groups, _group, d_model].
        """
        ranking = self.rank_experts(x, request, num_choices=self.k, num_balanced=self.k)
        expert = ranking.expert
        gate = balance.divide_by_sum(ranking.score) if self.normalizes else ranking.score
        losses = dict(ranking.losses)
        if self.balance_second_choices and self.k > 1:
            loss = _second_choice_balance(ranking, request)
            losses["second_place_loss"] = loss * (self.balance_loss / 2)

        is_first = mtf.equal(ops.indices(x.mesh, expert.shape[-1]), 0)
        wanted = mtf.logical_or(self.passes_policy(gate, request), is_first)
        wanted = mtf.logical_and(wanted, request.is_real)
        return Routing(
            expert=expert,
            gate=gate if self.gate_scale == 1 else gate * self.gate_scale,
            slot=self.assign_slots(expert, wanted, request.experts.size, request.capacity),
            capacity=request.capacity,
            probabilities=ranking.probabilities,
            losses=losses,
            updates=ranking.updates,
            asked=count_choices(wanted),
        )
