"""Top-2 (Lepikhin et al., 2020), and its extension to any number of choices."""

from collections.abc import Sequence
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.moe import balance, slots
from mtf_lib.moe.routers.scored import ScoredRouter
from mtf_lib.moe.routing import MAX_CHOICES, Routing, RoutingInput, count_choices
from mtf_lib.system.checks import check_choice, check_count, check_number


@dataclass(frozen=True, kw_only=True)
class TopK(ScoredRouter):
    """Each token goes to its `k` best experts, with gates that add up to 1 if `k` is above 1.

    Attributes:
        policy: Which choices after the first are made: 'all', 'none', those with a gate above
            the 'threshold', or at 'random' with probability gate / threshold. Outside training,
            'random' makes them all.
        balance_second_choices: Add half of their balance loss, as `second_place_loss`.
        in_token_order: By default all first choices queue before any second, so a later token
            can take the slot of an earlier one's second choice. This rules that out.
    """

    k: int = 2
    policy: str = "random"
    threshold: float = 0.2
    balance_second_choices: bool = False
    in_token_order: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("TopK.k", self.k, most=MAX_CHOICES)
        check_choice("TopK.policy", self.policy, ["all", "none", "threshold", "random"])
        check_number("TopK.threshold", self.threshold)

    def expert_dimensions(self, count: int) -> Sequence[mtf.Dimension]:
        self.check_choices("k", self.k, count)
        return super().expert_dimensions(count)

    def wanted(self, gate: mtf.Tensor, request: RoutingInput) -> mtf.Tensor:
        """Whether the policy would make a later choice that has this gate."""
        random = request.context.random
        if self.policy == "random" and random:
            return mtf.less(random.uniform("policy", gate.shape.dims) * self.threshold, gate)
        least = {"threshold": self.threshold, "none": float("inf")}.get(self.policy, -1.0)
        return mtf.greater(gate, least)

    def seat(
        self, expert: mtf.Tensor, wanted: mtf.Tensor, experts: int, capacity: int | None
    ) -> mtf.Tensor:
        """The slot of each choice."""
        assign = slots.token_by_token if self.in_token_order else slots.rank_by_rank
        return assign(expert, wanted, experts, capacity)

    def __call__(self, x: mtf.Tensor, request: RoutingInput) -> Routing:
        ranking = self.rank(x, request, self.k)
        expert, probabilities, losses = ranking.expert, ranking.probabilities, ranking.losses
        gate = balance.normalized(ranking.score) if self.k > 1 else ranking.score
        if self.balance_second_choices and self.k > 1:
            rest = probabilities * (1 - slots.indicator(slots.nth(expert, 0), request.experts))
            loss = balance.balance_loss(
                balance.normalized(rest), slots.nth(expert, 1), request.real, request.group
            )
            losses["second_place_loss"] = loss * (self.balance_loss / 2)

        first = mtf.equal(ops.indices(x.mesh, expert.shape[-1]), 0)
        wanted = mtf.logical_and(mtf.logical_or(self.wanted(gate, request), first), request.real)
        slot = self.seat(expert, wanted, request.experts.size, request.capacity)
        return Routing(
            expert,
            gate,
            slot,
            request.capacity,
            probabilities,
            losses,
            ranking.updates,
            asked=count_choices(wanted),
        )
