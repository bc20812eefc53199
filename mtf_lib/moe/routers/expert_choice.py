"""Expert choice: each expert takes the tokens of a group that it scores highest."""

from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.layers.linear import linear
from mtf_lib.moe import balance, slots
from mtf_lib.moe.choices import choices_dimension, count_choices
from mtf_lib.moe.routing import NO_SLOT, Router, Routing, RoutingInput
from mtf_lib.system.settings import NonNegative, Settings


def _take_best_tokens(scores: mtf.Tensor, request: RoutingInput) -> mtf.Tensor:
    """Lets each expert take the `capacity` tokens of a group that it scores highest.

    `scores` and the result are [..., experts, _group]. The result is the token's slot in the
    expert's buffer, or NO_SLOT if it is not taken or is padding.
    """

    def assign(part: tf.Tensor) -> tf.Tensor:
        rank = slots.descending_ranks(part)
        return tf.where((rank < request.capacity) & (part >= 0), rank, NO_SLOT)

    # No real score is negative, so padding comes last and can be told apart.
    priority = ops.select(request.is_real, scores, -1)
    return ops.on_slices(assign, [priority], scores.shape, tf.int32, name="slots")


def _uneven_demand(scores: mtf.Tensor, request: RoutingInput) -> mtf.Tensor:
    """The balance loss of expert-choice routing: 1 if all tokens are wanted equally, else more.

    `scores`, [..., _group, experts], add up to 1 over a group's tokens. A token's demand is its
    mean score, and the loss is `tokens * sum(demand^2)`, averaged over groups.
    """
    num_tokens = mtf.reduce_sum(mtf.cast(request.is_real, tf.float32), reduced_dim=request.group)
    demand = mtf.reduce_mean(scores, reduced_dim=scores.shape[-1])
    per_group = mtf.reduce_sum(mtf.square(demand), reduced_dim=request.group) * num_tokens
    return balance.mean_where(per_group, mtf.greater(num_tokens, 0))


@dataclass(frozen=True, kw_only=True)
class ExpertChoice(Router, Settings):
    """Lets the experts choose, by scores that are a softmax over the tokens of a group.

    A token's gates are its scores, divided by the number of experts that took it.

    Attributes:
        balance_loss: The weight of a loss that is least when all tokens are wanted equally.
        z_loss: The weight of the router z-loss.
        allow_lookahead: Accept it in a causal model, though later tokens affect earlier ones.
    """

    balance_loss: NonNegative = 0.01
    z_loss: NonNegative = 0.0
    allow_lookahead: bool = False

    needs_capacity = True

    def __call__(self, x: mtf.Tensor, request: RoutingInput) -> Routing:
        """Lets each expert fill its slots with the tokens of a group that it scores highest.

        `x` is the tokens' features, [*groups, _group, d_model]. A token may get any number of
        experts, and its gates are divided by that number.
        """
        self.check_lookahead(self.allow_lookahead, request)
        is_real = request.is_real
        # Every token has each expert as one of its choices, and the slots say which are served.
        choices = choices_dimension(request.experts.size)
        by_token = is_real.shape + choices
        by_expert = is_real.shape - request.group + choices + request.group

        logits = linear(x, "scores", [x.shape[-1]], [request.experts])
        by_choice = mtf.rename_dimension(logits, request.experts.name, choices.name)
        scores = ops.softmax(mtf.transpose(by_choice, by_expert), is_real)
        scores = ops.select(is_real, scores, 0)
        slot = mtf.transpose(_take_best_tokens(scores, request), by_token)
        scores = mtf.transpose(scores, by_token)
        num_takers = count_choices(mtf.not_equal(slot, NO_SLOT))

        losses = {"balance_loss": _uneven_demand(scores, request) * self.balance_loss}
        if self.z_loss:
            losses["z_loss"] = balance.z_loss(logits, is_real) * self.z_loss
        return Routing(
            expert=mtf.broadcast(ops.indices(x.mesh, choices), by_token),
            gate=scores / mtf.maximum(num_takers, 1.0),
            slot=slot,
            capacity=request.capacity,
            probabilities=balance.divide_by_sum(scores),
            losses=losses,
        )
