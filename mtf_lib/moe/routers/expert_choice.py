"""Expert choice: each expert takes the tokens of a group that it scores highest."""

from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.layers.linear import linear
from mtf_lib.moe import balance, slots
from mtf_lib.moe.routing import NO_SLOT, Router, Routing, RoutingInput, choices_dimension
from mtf_lib.system.checks import check_number, check_switches


@dataclass(frozen=True, kw_only=True)
class ExpertChoice(Router):
    """Scores are a softmax over the tokens. A token's are divided by the experts that took it.

    Attributes:
        balance_loss: The weight of a loss that is least when all tokens are wanted equally.
    """

    balance_loss: float = 0.01
    z_loss: float = 0.0
    allow_lookahead: bool = False

    needs_capacity = True

    def __post_init__(self) -> None:
        check_switches(self)
        check_number("ExpertChoice.balance_loss", self.balance_loss)
        check_number("ExpertChoice.z_loss", self.z_loss)

    def __call__(self, x: mtf.Tensor, request: RoutingInput) -> Routing:
        self.check_lookahead(self.allow_lookahead, request)
        real, group, choices = request.real, request.group, choices_dimension(request.experts.size)
        logits = linear(x, "scores", [x.shape[-1]], [request.experts])
        by_expert = real.shape - group + choices + group
        scores = mtf.rename_dimension(logits, request.experts.name, choices.name)
        scores = ops.select(real, ops.softmax(mtf.transpose(scores, by_expert), real), 0)

        def take_best(part: tf.Tensor) -> tf.Tensor:
            place = slots.ranks(part)
            return tf.where((place < request.capacity) & (part >= 0), place, NO_SLOT)

        keys = ops.select(real, scores, -1)
        slot = ops.on_slices(take_best, [keys], by_expert, tf.int32, name="slots")
        slot, scores = (mtf.transpose(y, real.shape + choices) for y in (slot, scores))
        takers = mtf.reduce_sum(
            mtf.cast(mtf.not_equal(slot, NO_SLOT), tf.float32), reduced_dim=choices
        )

        count = mtf.reduce_sum(mtf.cast(real, tf.float32), reduced_dim=group)
        demand = mtf.square(mtf.reduce_mean(scores, reduced_dim=choices))
        unevenness = mtf.reduce_sum(demand, reduced_dim=group) * count
        losses = {
            "balance_loss": balance.mean_where(unevenness, mtf.greater(count, 0))
            * self.balance_loss
        }
        if self.z_loss:
            losses["z_loss"] = balance.z_loss(logits, real) * self.z_loss
        expert = mtf.broadcast(ops.indices(x.mesh, choices), slot.shape)
        gate = scores / mtf.maximum(takers, 1.0)
        return Routing(expert, gate, slot, request.capacity, balance.normalized(scores), losses)
