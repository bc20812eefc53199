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
MAX_CHOICES = 64


def choices_dimension(count: int) -> mtf.Dimension:
    return mtf.Dimension("_choices", count)


@dataclass(frozen=True)
class RoutingInput:
    """What a router is told.

    Attributes:
        real: False for padding, which takes no slot and counts in no loss.
        experts: All of them, never split.
        capacity_factor: None if no token may be dropped.
    """

    real: mtf.Tensor
    experts: mtf.Dimension
    capacity_factor: float | None
    min_capacity: int
    context: Context

    @property
    def group(self) -> mtf.Dimension:
        return self.real.shape[-1]

    @property
    def capacity(self) -> int | None:
        """The slots that each expert has for each group."""
        if self.capacity_factor is None:
            return None
        return self.slots_for(self.group.size, self.experts.size, self.capacity_factor)

    def slots_for(self, tokens: int, experts: int, factor: float) -> int:
        return max(min(tokens, int(tokens * factor / experts)), self.min_capacity)


@dataclass(frozen=True)
class Routing:
    """What a router decides, for each choice of each token.

    Attributes:
        slot: Its place in the expert's buffer, or NO_SLOT if it is not served. Without a
            `capacity` only that difference matters.
        probabilities: Over the experts, for the entropy in the metrics.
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
        return mtf.not_equal(self.slot, NO_SLOT)


def count_choices(made: mtf.Tensor) -> mtf.Tensor:
    """For each token, how many of its choices are true in `made`."""
    choices = made.shape.get_dim_by_name(choices_dimension(0).name)
    return mtf.reduce_sum(mtf.to_float(made), reduced_dim=choices)


class Router:
    # Whether it has no meaning without a capacity, so that it can neither be dropless nor decode.
    needs_capacity: ClassVar[bool] = False

    def __call__(self, x: mtf.Tensor, request: RoutingInput) -> Routing:
        """`x` is float32, with the dimensions of `request.real` and `d_model`."""
        raise NotImplementedError

    def expert_dimensions(self, count: int) -> Sequence[mtf.Dimension]:
        """How the experts are arranged. Refuses a number of them that it cannot route to."""
        return [mtf.Dimension("experts", count)]

    def check_choices(self, setting: str, choices: int, experts: int) -> None:
        if choices > experts:
            raise UserError(
                f"{type(self).__name__}.{setting} is {choices}, but there are only {experts} "
                "experts to choose from."
            )

    def check_lookahead(self, allowed: bool, request: RoutingInput) -> None:
        if request.context.causal and not allowed:
            name = type(self).__name__
            raise UserError(
                f"The router {name} lets later tokens affect earlier ones, so a causal model "
                f"could learn to cheat. To accept that, set {name}.allow_lookahead = True."
            )
