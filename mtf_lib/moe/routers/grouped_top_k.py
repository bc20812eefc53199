"""DeepSeek-V3's router, which takes a token's experts from a few groups of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.moe.choices import gather_chosen, one_hot, top_k_indices
from mtf_lib.moe.routers.top_k import TopK
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count, OneOf

# A group is ranked by the sum of this many of its experts' biased scores.
_RANKED_BY = 2


@dataclass(frozen=True, kw_only=True)
class GroupedTopK(TopK):
    """Sends each token to the `k` best experts within its `best_groups` of `num_groups` groups.

    A group is consecutive experts, and is ranked by the sum of its two best scores. Choices are
    swayed by a bias for each expert, and gates are not.

    Attributes:
        num_groups: The equal groups that the experts form.
        best_groups: How many of those a token may choose from.
        scores: How logits become scores.
        policy: Which choices after the first are kept, as for `TopK`.
    """

    num_groups: Count = 8
    best_groups: Count = 4
    scores: Annotated[str, OneOf("softmax", "sigmoid")] = "sigmoid"
    policy: Annotated[str, OneOf("all", "none", "threshold", "random")] = "all"

    @property
    def has_bias(self) -> bool:
        """Always true: groups are ranked by biased scores, whether or not the bias moves."""
        return True

    def expert_dimensions(self, count: int) -> Sequence[mtf.Dimension]:
        """The one dimension of `count` experts. Refuses groups that cannot give `k` of them."""
        members, left_over = divmod(count, self.num_groups)
        if left_over or self.best_groups > self.num_groups:
            raise UserError(
                f"GroupedTopK cannot take {self.best_groups} (best_groups) of {self.num_groups} "
                f"equal groups (num_groups) of {count} experts."
            )
        self.check_choices("k", self.k, self.best_groups * members)
        return super().expert_dimensions(count)

    def choose(self, preference: mtf.Tensor, count: int) -> mtf.Tensor:
        """Each token's `count` best experts within its best groups, from [..., experts] scores."""
        *token_dims, experts = preference.shape
        groups = mtf.Dimension("_expert_groups", self.num_groups)
        members = mtf.Dimension("_members", experts.size // self.num_groups)
        by_group = mtf.reshape(mtf.stop_gradient(preference), [*token_dims, groups, members])
        leaders = gather_chosen(by_group, top_k_indices(by_group, min(_RANKED_BY, members.size)))
        group_score = mtf.reduce_sum(leaders, reduced_dim=leaders.shape[-1])
        best = one_hot(top_k_indices(group_score, self.best_groups), groups)
        is_open = mtf.greater(mtf.reduce_sum(best, output_shape=group_score.shape), 0)
        allowed = ops.select(is_open, by_group, float("-inf"))
        return top_k_indices(mtf.reshape(allowed, preference.shape), count)
