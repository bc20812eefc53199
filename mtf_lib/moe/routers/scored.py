"""What the routers share in which each token ranks the experts by a linear score."""

from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.variables import Constant, name_of, untrained
from mtf_lib.layers.linear import linear
from mtf_lib.moe import balance, slots
from mtf_lib.moe.routing import Router, RoutingInput
from mtf_lib.system.checks import check_choice, check_number, check_switches


@dataclass(frozen=True)
class Ranking:
    """Each token's favourite experts, and their scores, along `_choices`."""

    expert: mtf.Tensor
    score: mtf.Tensor
    probabilities: mtf.Tensor
    losses: dict[str, mtf.Tensor]
    updates: dict[str, mtf.Tensor]


@dataclass(frozen=True, kw_only=True)
class ScoredRouter(Router):
    """Settings of all such routers.

    Attributes:
        scores: 'softmax' over the experts, or a 'sigmoid' for each.
        balance_loss: The weight of the balance loss, as `z_loss` is that of the router z-loss.
        bias_rate: Balances with no loss. A bias for each expert sways the choice but not the
            gate, and moves by this much each step: down if the expert is busier than average.
    """

    scores: str = "softmax"
    balance_loss: float = 0.01
    z_loss: float = 0.0
    bias_rate: float = 0.0

    def __post_init__(self) -> None:
        check_switches(self)
        name = type(self).__name__
        check_choice(f"{name}.scores", self.scores, ["softmax", "sigmoid"])
        for setting in "balance_loss", "z_loss", "bias_rate":
            check_number(f"{name}.{setting}", getattr(self, setting))

    def rank(
        self,
        x: mtf.Tensor,
        request: RoutingInput,
        count: int,
        sample: bool = False,
        balanced: int = 0,
    ) -> Ranking:
        """The `count` best experts, or a sample. A bias evens out the first `balanced`, or all."""
        experts, real, random = request.experts, request.real, request.context.random
        logits = linear(x, "scores", [x.shape[-1]], [experts])
        if self.scores == "softmax":
            scores = probabilities = mtf.softmax(logits, experts)
        else:
            scores = mtf.sigmoid(logits)
            probabilities = balance.normalized(scores)

        bias = untrained(x.mesh, "bias", [experts], Constant(0)) if self.bias_rate else None
        preference = logits if bias is None else scores + bias
        if sample and random:
            log_score = mtf.log(mtf.maximum(scores if bias is None else preference, 1e-30))
            preference = log_score + random.gumbel("choice", logits.shape.dims)
        expert = slots.best(preference, count)

        losses, updates = {}, {}
        if self.balance_loss:
            loss = balance.balance_loss(probabilities, slots.nth(expert, 0), real, request.group)
            losses["balance_loss"] = loss * self.balance_loss
        if self.z_loss:
            losses["z_loss"] = balance.z_loss(logits, real) * self.z_loss
        if bias is not None:
            counted = mtf.slice(expert, 0, balanced or count, expert.shape[-1].name)
            load = balance.tally(counted, real, experts)
            excess = load * experts.size - mtf.reduce_sum(load)
            updates[name_of(bias)] = bias - ops.elementwise(tf.sign, excess) * self.bias_rate
        return Ranking(expert, slots.chosen(scores, expert), probabilities, losses, updates)
