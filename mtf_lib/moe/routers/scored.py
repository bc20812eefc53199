"""What the routers share in which each token ranks the experts by a linear score."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.variables import Constant, name_of, untrained
from mtf_lib.layers.linear import linear
from mtf_lib.moe import balance
from mtf_lib.moe.choices import gather_chosen, nth_choice, top_k_indices
from mtf_lib.moe.routing import Router, RoutingInput
from mtf_lib.system.settings import NonNegative, OneOf, Settings


@dataclass(frozen=True)
class Ranking:
    """Each token's favourite experts, before any has been given a slot.

    Attributes:
        expert: Their numbers, [..., _choices].
        score: Their scores, in the same shape.
        probabilities: Over all the experts. They, `losses` and `updates` are as in `Routing`.
    """

    expert: mtf.Tensor
    score: mtf.Tensor
    probabilities: mtf.Tensor
    losses: dict[str, mtf.Tensor]
    updates: dict[str, mtf.Tensor]


@dataclass(frozen=True, kw_only=True)
class ScoredRouter(Router, Settings):
    """The base of the routers that score the experts by a linear map of the token.

    Attributes:
        scores: 'softmax' over the experts, or a 'sigmoid' for each.
        balance_loss: The weight of the balance loss, as `z_loss` is that of the router z-loss.
        z_loss: The weight of the squared logarithm of the softmax's denominator.
        bias_rate: Balances with no loss. A bias for each expert sways the choice but not the
            gate, and moves by this much each step: down if the expert is busier than average.
        use_bias: Keep that bias even where `bias_rate` is 0, as an imported model does.
    """

    scores: Annotated[str, OneOf("softmax", "sigmoid")] = "softmax"
    balance_loss: NonNegative = 0.01
    z_loss: NonNegative = 0.0
    bias_rate: NonNegative = 0.0
    use_bias: bool = False

    takes_pieces: ClassVar[bool] = True

    @property
    def has_bias(self) -> bool:
        """Whether a bias for each expert sways the choice, be it moving or fixed."""
        return self.use_bias or bool(self.bias_rate)

    @property
    def uses_batch_statistics(self) -> bool:
        """The bias follows the load of the whole batch. The losses are means over groups."""
        return bool(self.bias_rate)

    def choose(self, preference: mtf.Tensor, count: int) -> mtf.Tensor:
        """Each token's `count` best experts, [..., _choices], by `preference`, [..., experts]."""
        return top_k_indices(preference, count)

    def rank_experts(
        self,
        x: mtf.Tensor,
        request: RoutingInput,
        *,
        num_choices: int,
        num_balanced: int,
        sample: bool = False,
    ) -> Ranking:
        """Scores the experts by a linear map of each token of `x`, and picks `num_choices`.

        Returns their numbers and scores, [..., _choices], with the probabilities of all experts,
        the auxiliary losses, and the next value of any load-balancing bias.

        Args:
            num_balanced: How many of a token's first choices count in the load that the bias evens.
            sample: In training, draw the experts in proportion to their scores instead.
        """
        experts = request.experts
        logits = linear(x, "scores", [x.shape[-1]], [experts])
        if self.scores == "softmax":
            scores = probabilities = mtf.softmax(logits, experts)
        else:
            scores = mtf.sigmoid(logits)
            probabilities = balance.divide_by_sum(scores)

        bias = untrained(x.mesh, "bias", [experts], Constant(0)) if self.has_bias else None
        biased_scores = scores if bias is None else scores + bias
        random = request.context.random
        if sample and random:
            # The highest of log score + Gumbel noise is a draw in proportion to the scores.
            log_scores = mtf.log(mtf.maximum(biased_scores, 1e-30))
            preference = log_scores + random.gumbel("choice", logits.shape.dims)
        else:
            # Logits still differ where their scores have been rounded to the same.
            preference = logits if bias is None else biased_scores
        expert = self.choose(preference, num_choices)

        losses = {}
        if self.balance_loss:
            first_choice = nth_choice(expert, 0)
            loss = balance.balance_loss(
                probabilities, first_choice, request.is_real, request.group, request.pieces
            )
            losses["balance_loss"] = loss * self.balance_loss
        if self.z_loss:
            losses["z_loss"] = balance.z_loss(logits, request.is_real) * self.z_loss
        updates = {}
        if self.bias_rate:
            counted = mtf.slice(expert, 0, num_balanced, expert.shape[-1].name)
            updates[name_of(bias)] = self._next_bias(bias, counted, request)
        return Ranking(expert, gather_chosen(scores, expert), probabilities, losses, updates)

    def _next_bias(self, bias: mtf.Tensor, expert: mtf.Tensor, request: RoutingInput) -> mtf.Tensor:
        """The next value of the per-expert routing `bias`, which balances load with no loss term.

        It falls by `bias_rate` for an expert that the choices in `expert` name more often than
        average, and rises by as much for one that they name less often.
        """
        load = balance.expert_load(expert, request.is_real, request.experts)
        excess = load * request.experts.size - mtf.reduce_sum(load)
        return bias - ops.elementwise(tf.sign, excess) * self.bias_rate
