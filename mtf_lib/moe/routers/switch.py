"""Switch routing (Fedus et al., 2021): one expert for each token, weighted by its raw score."""

from collections.abc import Sequence
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.moe import slots
from mtf_lib.moe.routers.scored import Ranking, ScoredRouter
from mtf_lib.moe.routing import MAX_CHOICES, Routing, RoutingInput
from mtf_lib.system.checks import check_choice, check_count, check_number


@dataclass(frozen=True, kw_only=True)
class Switch(ScoredRouter):
    """A full expert drops the later tokens.

    Attributes:
        noise: In training: 'jitter' multiplies the router's input by 1 +- `jitter`, 'dropout'
            drops `dropout_rate` of it, 'sample' draws the expert by its score, or 'none'.
    """

    noise: str = "jitter"
    jitter: float = 0.01
    dropout_rate: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        name = type(self).__name__
        check_choice(f"{name}.noise", self.noise, ["jitter", "dropout", "sample", "none"])
        check_number(f"{name}.jitter", self.jitter, below=1)
        check_number(f"{name}.dropout_rate", self.dropout_rate, below=1)

    def _choices(self, request: RoutingInput) -> int:
        return 1

    def _slots(self, ranking: Ranking, request: RoutingInput) -> mtf.Tensor:
        return slots.rank_by_rank(
            ranking.expert, request.real, request.experts.size, request.capacity, one_each=True
        )

    def __call__(self, x: mtf.Tensor, request: RoutingInput) -> Routing:
        random = request.context.random
        if self.noise == "jitter" and random:
            x *= random.uniform("jitter", x.shape.dims) * (2 * self.jitter) + (1 - self.jitter)
        elif self.noise == "dropout":
            x = request.context.dropout(x, self.dropout_rate)
        found = self.rank(x, request, self._choices(request), self.noise == "sample", balanced=1)
        slot, capacity = self._slots(found, request), request.capacity
        return Routing(
            found.expert,
            found.score,
            slot,
            capacity,
            found.probabilities,
            found.losses,
            found.updates,
            asked=1.0,
        )


@dataclass(frozen=True, kw_only=True)
class SwitchByPriority(Switch):
    """A full expert keeps the tokens that score it highest, wherever they stand."""

    allow_lookahead: bool = False

    def _slots(self, ranking: Ranking, request: RoutingInput) -> mtf.Tensor:
        if request.capacity is not None:
            self.check_lookahead(self.allow_lookahead, request)
        return slots.by_priority(
            ranking.expert, request.real, ranking.score, request.experts.size, request.capacity
        )


@dataclass(frozen=True, kw_only=True)
class NoTokenLeftBehind(Switch):
    """A token whose expert is full tries its next choices, `tries` in all."""

    tries: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("NoTokenLeftBehind.tries", self.tries, most=MAX_CHOICES)

    def expert_dimensions(self, count: int) -> Sequence[mtf.Dimension]:
        self.check_choices("tries", self.tries, count)
        return super().expert_dimensions(count)

    def _choices(self, request: RoutingInput) -> int:
        return 1 if request.capacity is None else self.tries
