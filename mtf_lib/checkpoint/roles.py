"""Which variables of a checkpoint only training needs."""

from collections.abc import Collection
from dataclasses import dataclass, field

from mtf_lib.core.variable import Role, Variable


@dataclass(frozen=True)
class Roles:
    """The names of the variables that a checkpoint holds beside those of the model itself."""

    optimizer: list = field(default_factory=list)
    training_only: list = field(default_factory=list)

    @classmethod
    def of(cls, variables: Collection[Variable]) -> "Roles":
        """What the variables say of themselves."""
        return cls(
            optimizer=[x.name for x in variables if x.role is Role.OPTIMIZER],
            training_only=[x.name for x in variables if x.training_only],
        )

    @classmethod
    def by_prefix(cls, names: Collection[str]) -> "Roles":
        """Those of a checkpoint that records none. Format version 1 marked them by their scopes."""
        return cls(
            optimizer=[name for name in names if name.startswith("optimizer/")],
            training_only=[name for name in names if name.startswith("training_only/")],
        )
