"""What a checkpoint records of its variables, so that it can be read without its model."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field

from mtf_lib.core.lora import down_name
from mtf_lib.core.variable import Role, Variable
from mtf_lib.core.weight_settings import WeightSettings


@dataclass(frozen=True)
class Roles:
    """What the variables of a checkpoint are for, where they are not plain weights of the model.

    Attributes:
        optimizer: The names of the optimizer's state, as `training_only` has those of the weights
            that evaluation and decoding do without.
        narrow: For each narrow weight, the fields of its `NarrowForm`.
        adapters: For each weight with an adapter, that one's `scale`, and the name of its A,
            `down`.
        in_base: The names of the variables that its base holds for it.
    """

    optimizer: list = field(default_factory=list)
    training_only: list = field(default_factory=list)
    narrow: dict = field(default_factory=dict)
    adapters: dict = field(default_factory=dict)
    in_base: list = field(default_factory=list)

    @classmethod
    def of(
        cls, variables: Collection[Variable], settings: WeightSettings = WeightSettings()
    ) -> "Roles":
        """The record for a checkpoint that holds all these variables of a model with `settings`."""
        adapters = {}
        for x in variables:
            if settings.lora and x.adapter and x.adapter.is_up:
                down = down_name(settings.lora.owner_of_down(x.weight_name))
                adapters[x.weight_name] = {"scale": x.adapter.scale, "down": down}
        return cls(
            optimizer=[variable.name for variable in variables if variable.role is Role.OPTIMIZER],
            training_only=[variable.name for variable in variables if variable.training_only],
            narrow={x.weight_name: asdict(x.narrow) for x in variables if x.narrow},
            adapters=adapters,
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
