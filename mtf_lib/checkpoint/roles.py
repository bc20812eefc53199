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
        """The roles that these variables declare."""
        return cls(
            optimizer=[variable.name for variable in variables if variable.role is Role.OPTIMIZER],
            training_only=[variable.name for variable in variables if variable.training_only],
        )

    @classmethod
    def by_prefix(cls, names: Collection[str]) -> "Roles":
        """The roles that variables' scopes imply, for a checkpoint that does not record them."""
        return cls(
            optimizer=[name for name in names if name.startswith("optimizer/")],
            training_only=[name for name in names if name.startswith("training_only/")],
        )
