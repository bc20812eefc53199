"""The description of one variable: its shape, its first value, and what it is for."""

import enum
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import stacking

# A matrix is multiplied with, a table is looked up in, and a vector is a scale or a bias.
Use = Literal["matrix", "table", "position_table", "vector"]


class Role(enum.Enum):
    """What changes a variable."""

    TRAINED = "trained"  # Gradients do.
    STATE = "state"  # Its own layer does, as with the moving averages of batch norm.
    OPTIMIZER = "optimizer"  # The optimizer keeps it for itself.
    FROZEN = "frozen"  # Nothing does. It belongs to another run, and is not saved with this one.


@dataclass(frozen=True)
class Variable:
    """All that runners, optimizers and tools know of one variable.

    Attributes:
        dtype: The type in which it is held and saved.
        inputs: For a matrix, the names of the dimensions that its product sums over.
        prunable: False keeps `mtf prune` away from it, unless it is asked for by name.
        training_only: Evaluation and decoding do not need it.
        frozen_model: For the role FROZEN, the name of the model that it belongs to.
        stack: The variable that a loop holds it in, beside those of the other layers.
    """

    name: str
    shape: mtf.Shape
    dtype: tf.DType
    initializer: Callable[..., mtf.Tensor]
    _: KW_ONLY
    role: Role = Role.TRAINED
    use: Use = "vector"
    inputs: tuple[str, ...] = ()
    prunable: bool = True
    training_only: bool = False
    frozen_model: str | None = None
    stack: "Variable | None" = None

    @property
    def trainable(self) -> bool:
        """Whether gradients may change it."""
        return self.role is Role.TRAINED

    @property
    def is_matrix(self) -> bool:
        """Whether it is a matrix, a kernel or a table, and not a scale or a bias."""
        own_dims = [dim for dim in self.shape if dim.name != stacking.LAYERS]
        return self.use != "vector" and len(own_dims) > 1

    @property
    def members(self) -> list["Variable"]:
        """The per-layer variables if this one stacks a loop's layers, and otherwise `[self]`."""
        if not stacking.is_stack(self.name):
            return [self]
        shape = mtf.Shape(self.shape.dims[1:])
        names = stacking.members(self.name)
        return [replace(self, name=name, shape=shape, stack=self) for name in names]
