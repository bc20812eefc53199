"""How a run holds a model's weights: which are narrow, and which have adapters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from mtf_lib.core.lora import LoRA, matches_alike
from mtf_lib.core.narrow_form import FLOAT32, FORMATS
from mtf_lib.core.variable import Role, Variable, as_weights
from mtf_lib.system.settings import InstanceOf, KnownAs, OneOf, Settings

Format = Annotated[str, OneOf(*FORMATS), KnownAs("Run.weights (--weights)")]
OptionalLoRA = Annotated[LoRA, InstanceOf(LoRA), KnownAs("lora")] | None


@dataclass(frozen=True)
class WeightSettings(Settings):
    """What `linear` and embeddings do about their matrices, whatever the model.

    Attributes:
        format: That of the narrow matrices and tables.
        narrow_variables: Patterns of those that may be narrow. None of them can be trained.
    """

    format: Format = FLOAT32
    narrow_variables: str | Sequence[str] = "*"
    lora: OptionalLoRA = None

    def for_training(self, frozen: str | Sequence[str]) -> "WeightSettings":
        """These settings with only untrained weights narrow: LoRA's base, or else the `frozen`."""
        if self.format == FLOAT32:
            return self
        return replace(self, narrow_variables="*" if self.lora else frozen)

    def trains_whole(self, weight: str, is_head: bool) -> bool:
        """Whether, under LoRA, the weight of that name is trained itself, unless it is adapted."""
        assert self.lora
        return is_head or matches_alike("LoRA.also_train", self.lora.also_train, weight)

    def may_narrow(self, weight: str) -> bool:
        """Whether these settings ask for the matrix or table of that name to be narrow."""
        if self.format == FLOAT32:
            return False
        return matches_alike("Run.narrow_variables", self.narrow_variables, weight)

    def base_names(self, variables: Mapping[str, Variable]) -> set[str]:
        """Those of a model's `variables` that LoRA leaves as they are. Without LoRA, none."""
        if not self.lora:
            return set()
        adapted = adapted_names(variables)
        return {
            name
            for name, x in variables.items()
            if x.role not in (Role.OPTIMIZER, Role.FROZEN)
            and not x.adapter
            and (x.weight_name in adapted or not self.trains_whole(x.weight_name, x.is_head))
        }

    def check_patterns(self, variables: Mapping[str, Variable]) -> None:
        """Refuses a pattern of LoRA's that names none of the model's `variables` that it could."""
        if self.lora:
            own = {name: x for name, x in variables.items() if x.role is not Role.FROZEN}
            weights = [name for name, x in as_weights(own).items() if not x.adapter]
            self.lora.check_patterns(weights, adapted_names(own))


def adapted_names(variables: Mapping[str, Variable]) -> set[str]:
    """The names of the matrices that have adapters among these variables."""
    return {x.weight_name for x in variables.values() if x.adapter and x.adapter.is_up}
