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
        """Lists which variables are the optimizer's state, and which are marked `training_only`.

        A checkpoint records this, so that its readers can tell them from the model's weights.
        """
        return cls(
            optimizer=[variable.name for variable in variables if variable.role is Role.OPTIMIZER],
            training_only=[variable.name for variable in variables if variable.training_only],
        )

    @classmethod
    def by_prefix(cls, names: Collection[str]) -> "Roles":
        """Tells the optimizer's and the training-only variables by how their `names` begin.

        This is for a checkpoint that does not record which those are.
        """
        return cls(
            optimizer=[name for name in names if name.startswith("optimizer/")],
            training_only=[name for name in names if name.startswith("training_only/")],
        )
