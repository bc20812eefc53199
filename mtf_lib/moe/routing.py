"""What passes between the layer, its router and the dispatch.

Tokens are cut into groups, which compete for an expert's slots separately. A tensor of them has
the dimensions [*groups, _group], and a tensor of their choices [*groups, _group, _choices].
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.layers.context import Context
from mtf_lib.system.errors import UserError

NO_SLOT = -1


@dataclass(frozen=True)
class RoutingInput:
    """What a router is told, beside the tokens' features.

    Attributes:
        is_real: For each token. False for padding, which takes no slot and counts in no loss.
        experts: A dimension that counts all of them, and is never split.
        capacity_factor: None if no token may be dropped.
        pieces: Without a capacity, a group may be cut into this many, so that every device has
            some. Each piece then stands as a group here.
    """

    is_real: mtf.Tensor
    experts: mtf.Dimension
    capacity_factor: float | None
    min_capacity: int
    context: Context
    pieces: int = 1

    @property
    def group(self) -> mtf.Dimension:
        """The dimension of the tokens within a group."""
        return self.is_real.shape[-1]

    @property
    def capacity(self) -> int | None:
        """How many tokens of one routing group each expert can take, or None for no limit."""
        if self.capacity_factor is None:
            return None
        return self.capacity_for(self.group.size, self.experts.size, self.capacity_factor)

    def capacity_for(self, tokens: int, experts: int, factor: float) -> int:
        """An expert's capacity: `factor * tokens / experts`, rounded down.

        It is capped at `tokens`, and then raised to at least `min_capacity`.
        """
        share = int(tokens * factor / experts)
        return max(min(share, tokens), self.min_capacity)


@dataclass(frozen=True, kw_only=True)
class Routing:
    """What a router decides.

    Attributes:
        expert: For each choice of each token, the number of its expert.
        gate: For each choice, the weight of that expert's output.
        slot: For each choice, its place in the expert's buffer, or NO_SLOT if it is not served.
            Without a `capacity` only that difference matters.
        capacity: The slots that each expert has for each group. None is dropless.
        probabilities: For each token, over the experts, for the entropy in the metrics.
        losses: Scalars to add to the objective, already weighted.
        updates: New values for variables that no gradient trains.
        addend: Added to the layer's output, for each token.
        asked: How many experts each token asked for, before any was full. None if the experts
            choose.
    """

    expert: mtf.Tensor
    gate: mtf.Tensor
    slot: mtf.Tensor
    capacity: int | None
    probabilities: mtf.Tensor
    losses: Mapping[str, mtf.Tensor] = field(default_factory=dict)
    updates: Mapping[str, mtf.Tensor] = field(default_factory=dict)
    addend: mtf.Tensor | None = None
    asked: mtf.Tensor | float | None = None

    @property
    def served(self) -> mtf.Tensor:
        """For each token's choice of an expert, whether it got a slot and so is computed."""
        return mtf.not_equal(self.slot, NO_SLOT)


class Router:
    """The base of all routers, which decide what experts serve a token, and with what weights."""

    # Whether it has no meaning without a capacity, so that it can neither be dropless nor decode.
    needs_capacity: ClassVar[bool] = False
    # Whether, without a capacity, it gives the same for groups that are cut into `pieces`.
    takes_pieces: ClassVar[bool] = False

    @property
    def uses_batch_statistics(self) -> bool:
        """Whether its losses or updates may change when a batch's groups are computed in parts."""
        return True

    def __call__(self, x: mtf.Tensor, request: RoutingInput) -> Routing:
        """Routes tokens whose features, `x`, are float32 of [*groups, _group, d_model]."""
        raise NotImplementedError

    def expert_dimensions(self, count: int) -> Sequence[mtf.Dimension]:
        """The dimensions that index `count` experts in their weights: by default just `experts`.

        A subclass raises here for a count that it cannot use.
        """
        return [mtf.Dimension("experts", count)]

    def check_choices(self, setting: str, choices: int, experts: int) -> None:
        """Refuses a `setting` that asks for more choices than there are experts."""
        if choices > experts:
            raise UserError(
                f"{type(self).__name__}.{setting} is {choices}, but there are only {experts} "
                "experts to choose from."
            )

    def check_lookahead(self, allowed: bool, request: RoutingInput) -> None:
        """Refuses a causal model, unless `allowed`. A router that reads later tokens calls it."""
        if request.context.causal and not allowed:
            name = type(self).__name__
            raise UserError(
                f"The router {name} lets later tokens affect earlier ones, so a causal model "
                f"could learn to cheat. To accept that, set {name}.allow_lookahead = True."
            )
