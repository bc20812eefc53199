"""The settings of low-rank adaptation (Hu et al., 2021), and the names of its variables."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated

from mtf_lib.core import stacking
from mtf_lib.core.patterns import matching, named_by
from mtf_lib.core.stacking import CannotLoop
from mtf_lib.system.checks import as_list, check_count
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import KnownAs, Positive, Settings, Whole

MAX_RANK = 4096


def down_name(weight: str) -> str:
    """The name of the first of the two matrices that adapt a weight: A, from inputs to rank."""
    return f"{weight}/lora_a"


def up_name(weight: str) -> str:
    """The name of the second of the two matrices that adapt a weight: B, from rank to outputs."""
    return f"{weight}/lora_b"


def matches_alike(setting: str, patterns: str | Sequence[str], name: str) -> bool:
    """Whether any of a setting's shell-style patterns matches the variable `name`.

    In a loop, one variable stands for a weight of several layers, and must be matched for all of
    them or for none.
    """
    members = set(stacking.members(name))
    matched = {x for pattern in as_list(setting, patterns) for x in named_by(pattern, members)}
    if matched and matched != members:
        raise CannotLoop(
            f"{setting} names '{min(matched)}' but not '{min(members - matched)}', and a loop "
            "treats its layers alike. Set Stack.loop = False, and use no pipeline."
        )
    return bool(matched)


@dataclass(frozen=True)
class LoRA(Settings):
    """Leaves each matrix W as it is, and trains `x W + (alpha / rank) x A B` with a thin A and B.

    Attributes:
        rank: The columns of A, and the rows of B.
        alpha: The default is twice the rank.
        targets: Patterns, such as '*/attention/query', of the matrices to adapt. The default is
            every linear layer's, but for routers and a classifier's head.
        also_train: Patterns of the weights that are trained whole. A classifier's head always is.
        ranks: Other ranks for the matrices that these patterns match. All have one scale.
        shared_inputs: Groups of one layer's matrices that share an A, such as
            `[('query', 'key', 'value')]`. That is what one adapter on a fused matrix amounts to.
    """

    rank: Annotated[int, Whole(most=MAX_RANK), KnownAs("LoRA.rank (--lora)")] = 8
    _: KW_ONLY
    alpha: Positive | None = None
    targets: str | Sequence[str] | None = None
    also_train: str | Sequence[str] = ()
    ranks: Mapping[str, int] = field(default_factory=dict)
    shared_inputs: Sequence[Sequence[str]] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.ranks, Mapping):
            raise UserError(f"LoRA.ranks is a dict such as {{'*/query': 16}}, not {self.ranks!r}.")
        for pattern, rank in self.ranks.items():
            check_count(f"LoRA.ranks['{pattern}']", rank, most=MAX_RANK)
        groups = self.shared_inputs
        if not (
            isinstance(groups, list | tuple) and all(isinstance(x, list | tuple) for x in groups)
        ):
            raise UserError(
                f"LoRA.shared_inputs is a list such as [('query', 'key')], not {groups!r}."
            )

    @property
    def scale(self) -> float:
        """The factor on every adapter's product: `alpha / rank`."""
        return 2.0 if self.alpha is None else self.alpha / self.rank

    def rank_for(self, weight: str, by_default: bool) -> int:
        """The rank of the adapter on the matrix named `weight`, or 0 if that gets none.

        `by_default` says whether it is of a kind that gets one where no `targets` are given.
        """
        if self.targets is None:
            is_target = by_default
        else:
            is_target = matches_alike("LoRA.targets", self.targets, weight)
        if not is_target:
            return 0
        others = (n for x, n in self.ranks.items() if matches_alike("LoRA.ranks", x, weight))
        return next(others, self.rank)

    def owner_of_down(self, weight: str) -> str:
        """The name of the matrix whose A the matrix `weight` uses: its own, unless it is shared."""
        layer, slash, own_name = weight.rpartition("/")
        group = next((group for group in self.shared_inputs if own_name in group), [own_name])
        return f"{layer}{slash}{group[0]}"

    def check_patterns(self, weights: Collection[str], adapted: Collection[str]) -> None:
        """Refuses a pattern that names none of a model's `weights`, or of the `adapted` ones."""
        for pattern in as_list("LoRA.targets", self.targets or ()):
            if matching("LoRA.targets", pattern, sorted(weights)).isdisjoint(adapted):
                raise UserError(f"LoRA.targets '{pattern}' matches no matrix of a linear layer.")
        if not adapted:
            raise UserError("LoRA has nothing to adapt: the model makes no call of `linear`.")
        own_names = {name.rpartition("/")[2] for name in adapted}
        unknown = {name for group in self.shared_inputs for name in group} - own_names
        if unknown:
            raise UserError(f"LoRA.shared_inputs names '{min(unknown)}', which no adapter is on.")
        matching("LoRA.ranks", list(self.ranks), sorted(adapted))
        matching("LoRA.also_train", self.also_train, sorted(weights))
