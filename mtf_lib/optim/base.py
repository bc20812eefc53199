"""What an optimizer is, and what it is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Protocol, runtime_checkable

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.stacking import LAYER_DIMENSIONS
from mtf_lib.core.variable import Role, Variable
from mtf_lib.core.variables import Constant, name_of, scope, untrained
from mtf_lib.system.checks import check_method
from mtf_lib.system.settings import Constraint

# The prefix, in checkpoints, of every optimizer's state.
STATE_SCOPE = "optimizer"


def own_dims(weight: mtf.Tensor) -> list[mtf.Dimension]:
    """A weight's dimensions, without the leading `_layers` of one stacked over a loop's layers."""
    return [dim for dim in weight.shape if dim.name not in LAYER_DIMENSIONS]


def state_variable(mesh: mtf.Mesh, name: str, dims: list[mtf.Dimension]) -> mtf.Tensor:
    """Declares, or reuses, an untrained float32 variable of optimizer state that starts at zero."""
    with scope(STATE_SCOPE), mesh.graph.declaring(role=Role.OPTIMIZER):
        return untrained(mesh, name, dims, Constant(0))


@dataclass(frozen=True)
class Clock:
    """Where training stands, as float32 scalars.

    Attributes:
        step: The number of updates before this one.
        learning_rate: That of this update.
        width_ratio: Under muP, for a hidden matrix, the model's width over that for which the rate
            was tuned. Otherwise 1. This one is a Python number.
    """

    step: mtf.Tensor
    learning_rate: mtf.Tensor
    width_ratio: float = 1.0


class Slots:
    """One weight's optimizer state. A slot starts at zero, and is split as its dimensions are.

    Attributes:
        variable: The description of the weight.
        updates: The new value of each slot, by the name of its variable.
    """

    variable: Variable

    def __init__(self, variable: Variable) -> None:
        """The optimizer's state for the weight that `variable` describes, with no updates yet."""
        self.variable = variable
        self.updates: dict[str, mtf.Tensor] = {}

    def get(self, name: str, like: mtf.Tensor) -> mtf.Tensor:
        """The value before this step of the weight's optimizer state `name`, such as a moment.

        The first use declares it, as zeros in the shape of `like`.
        """
        return state_variable(like.mesh, f"{self.variable.name}/{name}", like.shape.dims)

    def set(self, name: str, value: mtf.Tensor) -> None:
        """Records `value` as what the weight's optimizer state `name` will be after this step."""
        slot = self.get(name, value)
        self.updates[name_of(slot)] = mtf.transpose(value, slot.shape)

    def accumulate(self, name: str, term: mtf.Tensor, decay: mtf.Tensor | float) -> mtf.Tensor:
        """Updates the optimizer state `name` to `decay * old + term`, and returns the new value."""
        total = self.get(name, term) * decay + term
        self.set(name, total)
        return total

    def average(self, name: str, value: mtf.Tensor, decay: mtf.Tensor | float) -> mtf.Tensor:
        """Sets the moving average `name` to `decay * old + (1 - decay) * value`, and returns it."""
        return self.accumulate(name, value * (-decay + 1), decay)


class Optimizer(Protocol):
    """Turns one weight's gradient into its change. Any object with this method will do."""

    def change(
        self, weight: mtf.Tensor, gradient: mtf.Tensor, slots: Slots, clock: Clock
    ) -> mtf.Tensor:
        """The update to subtract from `weight`, with the learning rate already applied.

        `slots` reads and writes this weight's optimizer state. `clock` has the step number and the
        learning rate.
        """


@runtime_checkable
class TunesItself(Protocol):
    """An optimizer whose settings for a step follow from the gradients of all its weights."""

    def tuned(
        self, gradients: Sequence[tuple[mtf.Tensor, Slots]], shared: Slots, clock: Clock
    ) -> Optimizer:
        """The optimizer for this step. `shared` holds the state that belongs to no one weight."""


class IsOptimizer(Constraint):
    """An object with the method of `Optimizer`."""

    def check(self, setting: str, value: Any) -> None:
        """Refuses a value of `setting` that lacks an optimizer's method `change`."""
        check_method(setting, value, "change", "weight", "gradient", "slots", "clock")


CheckedOptimizer = Annotated[Optimizer, IsOptimizer()]
