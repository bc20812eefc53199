"""Declaring variables, and the step that gives them their first values."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import get_args

from mtf_lib.compat.tensorflow import mtf, tf, tf1
from mtf_lib.core import tf_initializers
from mtf_lib.core.layout import Placement
from mtf_lib.core.random import RandomStream
from mtf_lib.core.stages import LayerFunction
from mtf_lib.core.step import Step, StepGraph, building
from mtf_lib.core.subgraph import Tensors
from mtf_lib.core.variable import Use, Variable, with_whole_stacks
from mtf_lib.system.checks import check_choice

# The prefix, in checkpoints, of the variables that evaluation and decoding do without.
TRAINING_ONLY = "training_only"


@dataclass(frozen=True)
class Normal:
    """The initializer of normal values with the mean 0. They follow the seed and the name."""

    stddev: float

    def __call__(self, mesh: mtf.Mesh, variable: Variable, random: RandomStream) -> mtf.Tensor:
        """A variable's initial value: normal with mean 0 and `stddev`, seeded by its name too."""
        return random.normal(variable.name, variable.shape.dims) * self.stddev


@dataclass(frozen=True)
class Constant:
    """The initializer that gives every element the same value."""

    value: float

    def __call__(self, mesh: mtf.Mesh, variable: Variable, random: RandomStream) -> mtf.Tensor:
        """A variable's initial value: `self.value` in every element."""
        # A full-size constant would be written into the program.
        return mtf.broadcast(mtf.constant(mesh, self.value), variable.shape)


Initializer = Normal | Constant


def scope(name: str) -> AbstractContextManager[object]:
    """Prefixes the names of the variables and random draws inside."""
    return tf1.variable_scope(name)


@contextmanager
def training_only(graph: StepGraph) -> Iterator[None]:
    """The scope of the weights that a model needs only while it is trained."""
    with scope(TRAINING_ONLY), graph.declaring(training_only=True):
        yield


def weight(
    mesh: mtf.Mesh,
    name: str,
    dims: Sequence[mtf.Dimension],
    initializer: Initializer,
    dtype: tf.DType = tf.float32,
    *,
    use: Use | None = None,
) -> mtf.Tensor:
    """Declares a trainable float32 variable, and gives it as `dtype`. A name used again is shared.

    Args:
        use: 'matrix', 'table', 'position_table', or 'vector' for a scale or a bias. Weight decay
            and pruning leave a vector alone, as they do anything with a single dimension.
    """
    traits = {}
    if use is not None:
        check_choice(f"The use of the weight '{name}'", use, get_args(Use))
        traits["use"] = use
    with mesh.graph.declaring(**traits):
        return mtf.get_variable(mesh, name, dims, activation_dtype=dtype, initializer=initializer)


def untrained(
    mesh: mtf.Mesh, name: str, dims: Sequence[mtf.Dimension], initializer: Initializer
) -> mtf.Tensor:
    """Declares a float32 variable that no gradient changes, only `mtf.assign` or an update."""
    return mtf.get_variable(mesh, name, list(dims), initializer=initializer, trainable=False)


def name_of(variable: mtf.Tensor) -> str:
    """The name of the variable that a tensor was read from, through any casts and reshapes."""
    while not isinstance(variable.operation, mtf.Variable):
        (variable,) = variable.operation.inputs
    return variable.operation.name


def scoped_name(name: str) -> str:
    """The full name that a variable called `name` would get in the current scope."""
    return f"{tf1.get_variable_scope().name}/{name}".lstrip("/")


def _first_value(graph: StepGraph, variable: Variable, random: RandomStream) -> mtf.Tensor:
    """A variable's initial value, from our own initializer or a TensorFlow one, in its dtype."""
    initializer = variable.initializer
    if not isinstance(initializer, Initializer):
        initializer = tf_initializers.first_value
    return mtf.cast(initializer(graph.mesh, variable, random), variable.dtype)


def _first_stacks(graph: StepGraph, stacks: Sequence[Variable], random: RandomStream) -> Tensors:
    """Initializes variables that are stacked over equally many layers, one layer per iteration.

    Returns a [layers, ...] tensor for each. A layer gets the values that it would get unstacked.
    """

    layers_dim = stacks[0].shape[0]
    layers = [replace(stack, shape=stack.shape - layers_dim) for stack in stacks]

    def one_layer() -> Tensors:
        return [_first_value(graph, layer, random) for layer in layers]

    return LayerFunction.trace(graph.mesh, layers_dim, one_layer).for_each_layer()


def initial_values(placement: Placement, variables: Iterable[Variable]) -> Step:
    """Builds the initialization step: from the input `seed`, each variable's split first value.

    If `variables` includes every layer of a stack (one variable for all the layers of a loop), the
    step updates the stack instead of the per-layer variables.
    """
    singles, all_stacks = with_whole_stacks(variables)
    stacks_by_depth: dict[mtf.Dimension, list[Variable]] = {}
    for stack in all_stacks:
        stacks_by_depth.setdefault(stack.shape[0], []).append(stack)

    with building(placement) as graph:
        random = RandomStream(graph.input("seed"))
        values = {x.name: _first_value(graph, x, random) for x in singles}
        for stacks in stacks_by_depth.values():
            for stack, value in zip(stacks, _first_stacks(graph, stacks, random), strict=True):
                values[stack.name] = value
        step = graph.finish("initialization", {}, values)

    initialized = [*singles, *all_stacks]
    # Another initializer is a user's code, which its `repr` does not describe.
    has_recipe = all(type(x.initializer) in (Normal, Constant) for x in initialized)
    return replace(step, recipe=repr(initialized) if has_recipe else None)
