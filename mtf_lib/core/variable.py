"""The description of one variable: its shape, its first value, and what it is for."""

import enum
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, NamedTuple

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import stacking
from mtf_lib.core.narrow_form import NarrowForm

# A matrix is multiplied with, a table is looked up in, and a vector is a scale or a bias.
Use = Literal["matrix", "table", "position_table", "vector"]


class Role(enum.Enum):
    """What changes a variable."""

    TRAINED = "trained"  # Gradients do.
    STATE = "state"  # Its own layer does, as with the moving averages of batch norm.
    OPTIMIZER = "optimizer"  # The optimizer keeps it for itself.
    NARROW = "narrow"  # Nothing does. It holds the values or the scales of a rounded weight.
    FROZEN = "frozen"  # Nothing does. It belongs to another run, and is not saved with this one.


class Adapter(NamedTuple):
    """What one of LoRA's two matrices is: A, or with `is_up` B. Their product has the `scale`."""

    is_up: bool
    scale: float


@dataclass(frozen=True)
class Variable:
    """All that runners, optimizers and tools know of one variable.

    Attributes:
        dtype: The type in which it is held and saved.
        inputs: For a matrix, the names of the dimensions that its product sums over.
        prunable: False keeps `mtf prune` away from it, unless it is asked for by name.
        is_head: It belongs to a classifier's own last layers, which LoRA trains whole.
        gives_logits: It is an output layer's matrix. Its product is float32, and never 8 bits.
        stays_precise: Small errors in it matter, as in a router. It is never narrow, and gets no
            adapter unless asked to.
        narrow: The form of the weight whose values or scales it holds.
        adapter: Its part in the adapter of a weight.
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
    is_head: bool = False
    gives_logits: bool = False
    stays_precise: bool = False
    narrow: NarrowForm | None = None
    adapter: Adapter | None = None
    training_only: bool = False
    frozen_model: str | None = None
    stack: "Variable | None" = None

    @property
    def trainable(self) -> bool:
        """Whether gradients may change it."""
        return self.role is Role.TRAINED

    @property
    def weight_name(self) -> str:
        """The name of the weight that it is a narrow part of, or adapts. Otherwise its own."""
        return self.name.rpartition("/")[0] if self.narrow or self.adapter else self.name

    @property
    def is_matrix(self) -> bool:
        """Whether it is a matrix, a kernel or a table, and not a scale or a bias."""
        own_dims = [dim for dim in self.shape if dim.name not in stacking.LAYER_DIMENSIONS]
        return self.use != "vector" and len(own_dims) > 1

    @property
    def members(self) -> list["Variable"]:
        """The per-layer variables if this one stacks a loop's layers, and otherwise `[self]`."""
        if not stacking.is_stack(self.name):
            return [self]
        shape = mtf.Shape(self.shape.dims[1:])
        names = stacking.members(self.name)
        return [replace(self, name=name, shape=shape, stack=self) for name in names]


def with_whole_stacks(variables: Iterable[Variable]) -> tuple[list[Variable], list[Variable]]:
    """The variables that stay by themselves, and the stacks whose members are all among them."""
    singles = {x.name: x for x in variables}
    stacks = []
    for stack in {x.stack.name: x.stack for x in singles.values() if x.stack}.values():
        members = stacking.members(stack.name)
        if all(name in singles for name in members):
            stacks.append(stack)
            for name in members:
                del singles[name]
    return list(singles.values()), stacks


def as_weights(variables: Mapping[str, Variable]) -> dict[str, Variable]:
    """The variables, with each narrow weight as one float32 variable in the place of its arrays."""
    weights = {}
    for name, x in variables.items():
        if x.narrow is None:
            weights[name] = x
            continue
        shape = mtf.Shape([mtf.Dimension(*dim) for dim in x.narrow.dims])
        role = Role.TRAINED if x.role is Role.NARROW else x.role
        weights[x.weight_name] = replace(
            x, name=x.weight_name, shape=shape, dtype=tf.float32, role=role, narrow=None, stack=None
        )
    return weights


def narrow_forms(variables: Mapping[str, Variable]) -> dict[str, NarrowForm]:
    """The form of each narrow weight whose arrays are among `variables`, by the weight's name."""
    return {x.weight_name: x.narrow for x in variables.values() if x.narrow}
