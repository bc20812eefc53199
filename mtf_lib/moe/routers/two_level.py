"""Two levels of top-2 routing: first among clusters, then within each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.variables import scope
from mtf_lib.layers.linear import linear
from mtf_lib.moe import balance, slots
from mtf_lib.moe.routers.top_k import TopK
from mtf_lib.moe.routing import Router, Routing, RoutingInput, count_choices
from mtf_lib.system.checks import check_count, check_number, check_part
from mtf_lib.system.errors import UserError


@dataclass(frozen=True, kw_only=True)
class TwoLevel(Router):
    """The experts form a grid of `expert_clusters` x `experts`, and a layout may split each.

    A token's place in a cluster, if its gate is above a half, chooses two of its experts. Any
    other place takes only the best, at weight 1, and queues as a second choice. Both levels are
    decided where the token is, so it travels once, along one mesh axis after the other.

    Attributes:
        outer: Chooses the clusters. Its policy, queueing and balance loss apply to both levels.
        inner_capacity_factor: Relative to the slots that a cluster has for a group.
    """

    num_clusters: int = 4
    outer: TopK = TopK()
    inner_capacity_factor: float = 1.0

    def __post_init__(self) -> None:
        check_count("TwoLevel.num_clusters", self.num_clusters, least=2)
        check_part("TwoLevel.outer", self.outer, TopK)
        check_number("TwoLevel.inner_capacity_factor", self.inner_capacity_factor, positive=True)
        if self.outer.k != 2:
            raise UserError(f"TwoLevel.outer must choose 2 clusters, not {self.outer.k}.")

    def expert_dimensions(self, count: int) -> Sequence[mtf.Dimension]:
        if count % self.num_clusters or count < 2 * self.num_clusters:
            raise UserError(
                f"{count} experts cannot form TwoLevel.num_clusters = {self.num_clusters} equal "
                "clusters of 2 or more."
            )
        clusters = mtf.Dimension("expert_clusters", self.num_clusters)
        return [clusters, mtf.Dimension("experts", count // self.num_clusters)]

    def __call__(self, x: mtf.Tensor, request: RoutingInput) -> Routing:
        clusters = mtf.Dimension("_clusters", self.num_clusters)
        members = mtf.Dimension("_members", request.experts.size // clusters.size)
        with scope("outer"):
            outer = self.outer(x, replace(request, experts=clusters))
        logits = linear(x, "inner", [x.shape[-1]], [clusters, members])
        probabilities = mtf.softmax(logits, members)

        def within(rank: int) -> tuple[mtf.Tensor, mtf.Tensor, mtf.Tensor]:
            """The two best experts in a token's cluster, and their gates."""
            cluster = slots.nth(outer.expert, rank)
            scores = probabilities * slots.indicator(cluster, clusters)
            scores = mtf.reduce_sum(scores, reduced_dim=clusters)
            member = slots.best(scores, 2)
            return cluster, member, balance.normalized(slots.chosen(scores, member))

        (first, member, inner_gate), (second, other_member, _) = within(0), within(1)
        gate, served = slots.nth(outer.gate, 0), mtf.cast(outer.served, tf.int32)
        in_first, in_second = (mtf.cast(slots.nth(served, rank), tf.bool) for rank in range(2))
        strong = mtf.logical_and(in_first, mtf.greater(gate, 0.5))

        # A weak place in the first cluster, which only a tie gives, takes the strong one's second.
        best = slots.nth(member, 0)
        next_member = ops.select(strong, slots.nth(member, 1), best)
        next_gate = ops.select(strong, slots.nth(inner_gate, 1), 1)
        expert = [first * members.size + best, first * members.size + next_member]
        expert.append(second * members.size + slots.nth(other_member, 0))
        gates = [gate * slots.nth(inner_gate, 0), gate * next_gate, slots.nth(outer.gate, 1)]
        wanted = [
            strong,
            mtf.logical_and(in_first, self.outer.wanted(next_gate, request)),
            in_second,
        ]

        capacity = outer.capacity and request.slots_for(
            outer.capacity, members.size, self.inner_capacity_factor
        )
        chosen = slots.stacked(expert)
        slot = self.outer.seat(chosen, slots.stacked(wanted), request.experts.size, capacity)
        counted = mtf.logical_and(mtf.cast(slots.indicator(first, clusters), tf.bool), strong)
        inner_loss = balance.balance_loss(probabilities, best, counted, request.group)
        losses = {**outer.losses, "inner_balance_loss": inner_loss * self.outer.balance_loss}
        joint = mtf.reshape(
            probabilities * outer.probabilities, request.real.shape + request.experts
        )
        turned_away = outer.asked - count_choices(outer.served)  # By a cluster that was full.
        asked = count_choices(slots.stacked(wanted)) + turned_away
        return Routing(
            chosen, slots.stacked(gates), slot, capacity, joint, losses, outer.updates, asked=asked
        )
