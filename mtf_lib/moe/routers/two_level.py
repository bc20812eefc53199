"""Two levels of top-2 routing: first among clusters, then within each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.variables import scope
from mtf_lib.layers.linear import linear
from mtf_lib.moe import balance
from mtf_lib.moe.choices import (
    count_choices,
    gather_chosen,
    nth_choice,
    one_hot,
    stack_choices,
    top_k_indices,
)
from mtf_lib.moe.routers.top_k import TopK
from mtf_lib.moe.routing import Router, Routing, RoutingInput
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import InstanceOf, Positive, Settings, Whole


class _Visit(NamedTuple):
    """One of the two clusters that each token has chosen, and how it ranks the experts there.

    Attributes:
        served: Whether the cluster has room for the token.
        best_member: The number, within the cluster, of its best expert. `next_member` comes next.
        member_gates: The gates of those two, which add up to 1, [..., _choices].
    """

    cluster: mtf.Tensor
    cluster_gate: mtf.Tensor
    served: mtf.Tensor
    best_member: mtf.Tensor
    next_member: mtf.Tensor
    member_gates: mtf.Tensor


def _visit(outer: Routing, rank: int, probabilities: mtf.Tensor) -> _Visit:
    """Finds each token's two best experts within its first (`rank` 0) or second chosen cluster.

    `outer` is the routing of tokens to clusters of experts, and `probabilities` are those of the
    experts within each cluster, [..., clusters, members].
    """
    *_, clusters, _members = probabilities.shape
    cluster = nth_choice(outer.expert, rank)
    scores = mtf.reduce_sum(probabilities * one_hot(cluster, clusters), reduced_dim=clusters)
    members = top_k_indices(scores, 2)
    return _Visit(
        cluster=cluster,
        cluster_gate=nth_choice(outer.gate, rank),
        served=mtf.cast(nth_choice(mtf.cast(outer.served, tf.int32), rank), tf.bool),
        best_member=nth_choice(members, 0),
        next_member=nth_choice(members, 1),
        member_gates=balance.divide_by_sum(gather_chosen(scores, members)),
    )


@dataclass(frozen=True, kw_only=True)
class TwoLevel(Router, Settings):
    """Sends each token to two clusters of experts, and on to up to three experts within them.

    The experts form a grid of `expert_clusters` x `experts`, and a layout may split each. A token
    whose gate for a cluster is above a half is strong there, and chooses two of its experts.
    Otherwise it takes only the best, at weight 1, and queues as a second choice. Both levels are
    decided where the token is, so it travels once, along one mesh axis after the other.

    Attributes:
        num_clusters: The equal clusters that the experts form.
        outer: Chooses the clusters. Its policy, queueing and balance loss apply to both levels.
        inner_capacity_factor: Relative to the slots that a cluster has for a group.
    """

    num_clusters: Annotated[int, Whole(least=2)] = 4
    outer: Annotated[TopK, InstanceOf(TopK)] = TopK()
    inner_capacity_factor: Positive = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.outer.k != 2:
            raise UserError(f"TwoLevel.outer must choose 2 clusters, not {self.outer.k}.")
        self.outer.expert_dimensions(self.num_clusters)  # It refuses a count that does not suit it.

    def expert_dimensions(self, count: int) -> Sequence[mtf.Dimension]:
        """The grid of `count` experts: clusters, and the experts in each. Refuses an uneven one."""
        if count % self.num_clusters or count < 2 * self.num_clusters:
            raise UserError(
                f"{count} experts cannot form TwoLevel.num_clusters = {self.num_clusters} equal "
                "clusters of 2 or more."
            )
        clusters = mtf.Dimension("expert_clusters", self.num_clusters)
        return [clusters, mtf.Dimension("experts", count // self.num_clusters)]

    def __call__(self, x: mtf.Tensor, request: RoutingInput) -> Routing:
        """Routes each token to two clusters by `outer`, and then to up to three of their experts.

        `x` is the tokens' features, [*groups, _group, d_model]. A token is strong in its first
        cluster if its gate there is above a half, and only those count in the inner balance loss.
        """
        clusters = mtf.Dimension("_clusters", self.num_clusters)
        members = mtf.Dimension("_members", request.experts.size // clusters.size)
        with scope("outer"):
            outer = self.outer(x, replace(request, experts=clusters))
        inner_logits = linear(x, "inner", [x.shape[-1]], [clusters, members])
        inner_probabilities = mtf.softmax(inner_logits, members)
        first = _visit(outer, 0, inner_probabilities)
        second = _visit(outer, 1, inner_probabilities)
        is_strong = mtf.logical_and(first.served, mtf.greater(first.cluster_gate, 0.5))
        expert, gate, wanted = self._three_choices(first, second, is_strong, members, request)

        capacity = None
        if outer.capacity is not None:
            factor = self.inner_capacity_factor
            capacity = request.capacity_for(outer.capacity, members.size, factor)
        in_cluster = mtf.cast(one_hot(first.cluster, clusters), tf.bool)
        counted = mtf.logical_and(in_cluster, is_strong)
        inner_loss = balance.balance_loss(
            inner_probabilities, first.best_member, counted, request.group
        )
        joint_probabilities = inner_probabilities * outer.probabilities
        refused_by_clusters = outer.asked - count_choices(outer.served)
        return Routing(
            expert=expert,
            gate=gate,
            slot=self.outer.assign_slots(expert, wanted, request.experts.size, capacity),
            capacity=capacity,
            probabilities=mtf.reshape(joint_probabilities, request.is_real.shape + request.experts),
            losses={**outer.losses, "inner_balance_loss": inner_loss * self.outer.balance_loss},
            updates=outer.updates,
            asked=count_choices(wanted) + refused_by_clusters,
        )

    def _three_choices(
        self,
        first: _Visit,
        second: _Visit,
        is_strong: mtf.Tensor,
        members: mtf.Dimension,
        request: RoutingInput,
    ) -> tuple[mtf.Tensor, mtf.Tensor, mtf.Tensor]:
        """Each token's choices: two experts in its first cluster, and one in its second.

        `is_strong` says that the first cluster serves the token, with a gate above a half.
        `members` counts a cluster's experts. Returns the experts' overall numbers, their gates, and
        whether each choice is made, all of [..., _choices].
        """
        # A token that is not strong in its first cluster, which only a tie gives, makes no first
        # choice. It asks for its best expert there as its second.
        next_member = ops.select(is_strong, first.next_member, first.best_member)
        next_gate = ops.select(is_strong, nth_choice(first.member_gates, 1), 1)
        experts = [
            first.cluster * members.size + first.best_member,
            first.cluster * members.size + next_member,
            second.cluster * members.size + second.best_member,
        ]
        gates = [
            first.cluster_gate * nth_choice(first.member_gates, 0),
            first.cluster_gate * next_gate,
            second.cluster_gate,
        ]
        wanted = [
            is_strong,
            mtf.logical_and(first.served, self.outer.passes_policy(next_gate, request)),
            second.served,
        ]
        return stack_choices(experts), stack_choices(gates), stack_choices(wanted)
