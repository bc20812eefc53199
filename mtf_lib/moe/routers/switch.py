"""Switch routing (Fedus et al., 2021): one expert for each token, weighted by its raw score."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.layers.context import Context
from mtf_lib.moe import slots
from mtf_lib.moe.choices import MAX_CHOICES
from mtf_lib.moe.routers.scored import Ranking, ScoredRouter
from mtf_lib.moe.routing import Routing, RoutingInput
from mtf_lib.system.settings import OneOf, Rate, Whole


@dataclass(frozen=True, kw_only=True)
class Switch(ScoredRouter):
    """Sends each token to its best expert. A full expert drops the later tokens.

    Attributes:
        noise: In training: 'jitter' multiplies the router's input by 1 +- `jitter`, 'dropout'
            drops `dropout_rate` of it, 'sample' draws the expert by its score, or 'none'.
        jitter: Under the noise 'jitter', inputs are multiplied by 1 plus or minus up to this.
    """

    noise: Annotated[str, OneOf("jitter", "dropout", "sample", "none")] = "jitter"
    jitter: Rate = 0.01
    dropout_rate: Rate = 0.1

    def __call__(self, x: mtf.Tensor, request: RoutingInput) -> Routing:
        """Sends each token to one expert, with that expert's score as its gate.

        `x` is the tokens' features, [*groups, _group, d_model]. Subclasses change how many experts
        a token may try, and which tokens a full expert keeps.
        """
        ranking = self.rank_experts(
            self._add_input_noise(x, request.context),
            request,
            num_choices=self._num_tries(request),
            num_balanced=1,
            sample=self.noise == "sample",
        )
        return Routing(
            expert=ranking.expert,
            gate=ranking.score,
            slot=self._assign_slots(ranking, request),
            capacity=request.capacity,
            probabilities=ranking.probabilities,
            losses=ranking.losses,
            updates=ranking.updates,
            asked=1.0,
        )

    def _add_input_noise(self, x: mtf.Tensor, context: Context) -> mtf.Tensor:
        """Applies jitter or dropout to the router's input, if in training and `noise` says so."""
        if self.noise == "jitter" and context.random:
            uniform = context.random.uniform("jitter", x.shape.dims)
            return x * (uniform * (2 * self.jitter) + (1 - self.jitter))
        if self.noise == "dropout":
            return context.dropout(x, self.dropout_rate)
        return x

    def _num_tries(self, request: RoutingInput) -> int:
        """How many experts a token may try, until one has room."""
        return 1

    def _assign_slots(self, ranking: Ranking, request: RoutingInput) -> mtf.Tensor:
        """Each choice's slot in its expert's buffer, or NO_SLOT. A token gets at most one slot."""
        return slots.assign_by_rank(
            ranking.expert,
            request.is_real,
            request.experts.size,
            request.capacity,
            one_per_token=True,
        )


@dataclass(frozen=True, kw_only=True)
class SwitchByPriority(Switch):
    """Switch routing in which a full expert keeps the tokens that score it highest.

    Attributes:
        allow_lookahead: Accept it in a causal model, though later tokens affect earlier ones.
    """

    allow_lookahead: bool = False

    def _assign_slots(self, ranking: Ranking, request: RoutingInput) -> mtf.Tensor:
        """Gives each expert's slots to the tokens that score it highest, wherever they stand."""
        if request.capacity is not None:
            self.check_lookahead(self.allow_lookahead, request)
        return slots.assign_by_priority(
            ranking.expert, request.is_real, ranking.score, request.experts.size, request.capacity
        )


@dataclass(frozen=True, kw_only=True)
class NoTokenLeftBehind(Switch):
    """Switch routing in which a token whose expert is full tries its next, `tries` in all.

    Attributes:
        tries: How many experts a token tries in all.
    """

    tries: Annotated[int, Whole(most=MAX_CHOICES)] = 4

    def expert_dimensions(self, count: int) -> Sequence[mtf.Dimension]:
        """The one dimension of `count` experts. Refuses fewer than a token's `tries`."""
        self.check_choices("tries", self.tries, count)
        return super().expert_dimensions(count)

    def _num_tries(self, request: RoutingInput) -> int:
        """How many experts a token may try in turn. One is enough if none can be full."""
        return 1 if request.capacity is None else self.tries
