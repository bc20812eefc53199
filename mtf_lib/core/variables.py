"""Declaring variables, and the step that gives them their first values."""

import fnmatch
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import get_args

from mtf_lib.compat.tensorflow import mtf, tf, tf1
from mtf_lib.core import stacking, tf_initializers
from mtf_lib.core.layout import Placement
from mtf_lib.core.random import RandomStream
from mtf_lib.core.repeat import Iteration, LoopValues, repeat
from mtf_lib.core.step import Step, StepGraph, building
from mtf_lib.core.subgraph import Tensors
from mtf_lib.core.variable import Use, Variable
from mtf_lib.system.checks import as_list, check_choice
from mtf_lib.system.errors import UserError, suggest

# The prefix, in checkpoints, of the variables that evaluation and decoding do without.
TRAINING_ONLY = "training_only"


@dataclass(frozen=True)
class Normal:
    stddev: float

    def __call__(self, mesh: mtf.Mesh, variable: Variable, random: RandomStream) -> mtf.Tensor:
        return random.normal(variable.name, variable.shape.dims) * self.stddev


@dataclass(frozen=True)
class Constant:
    value: float

    def __call__(self, mesh: mtf.Mesh, variable: Variable, random: RandomStream) -> mtf.Tensor:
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
    """A trainable float32 variable, read as `dtype`. Asking for a name again shares it.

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
    """A float32 variable that only a step's updates change. Its key there is `name_of(x)`."""
    return mtf.get_variable(mesh, name, list(dims), initializer=initializer, trainable=False)


def name_of(variable: mtf.Tensor) -> str:
    while not isinstance(variable.operation, mtf.Variable):
        (variable,) = variable.operation.inputs
    return variable.operation.name


def scoped_name(name: str) -> str:
    return f"{tf1.get_variable_scope().name}/{name}".lstrip("/")


def named_by(pattern: str, names: Collection[str]) -> list[str]:
    """The variables that a pattern names, itself or through a scope above them."""
    return fnmatch.filter(names, pattern) + fnmatch.filter(names, f"{pattern.rstrip('/')}/*")


def matching(setting: str, patterns: object, names: Sequence[str]) -> set[str]:
    """The variables that any pattern names. One that names none is an error."""
    found: set[str] = set()
    for pattern in as_list(setting, patterns):
        matched = named_by(pattern, names)
        if not matched:
            scopes = ", ".join(sorted({name.split("/")[0] for name in names}))
            raise UserError(
                f"{setting} '{pattern}' matches no variable.{suggest(pattern, names)} Names "
                f"begin with: {scopes}."
            )
        found.update(matched)
    return found


def _first_value(graph: StepGraph, variable: Variable, random: RandomStream) -> mtf.Tensor:
    initializer = variable.initializer
    if not isinstance(initializer, Initializer):
        initializer = tf_initializers.first_value
    return mtf.cast(initializer(graph.mesh, variable, random), variable.dtype)


def _first_stacks(graph: StepGraph, stacks: Sequence[Variable], random: RandomStream) -> Tensors:
    def of_one_layer(turn: Iteration, _: Tensors) -> LoopValues:
        with graph.looping(turn):
            layers = [replace(x, shape=x.shape - turn.dim) for x in stacks]
            return LoopValues(stacked=[_first_value(graph, x, random) for x in layers])

    return repeat(graph.mesh, stacks[0].shape[0], of_one_layer).stacked


def initial_values(placement: Placement, variables: Iterable[Variable]) -> Step:
    """A step that takes `seed` and updates each variable to its first value, already split.

    Where all the members of a stack are asked for, it updates the stack.
    """
    singles, by_depth = {x.name: x for x in variables}, dict[int, list[Variable]]()
    for stack in {x.stack.name: x.stack for x in singles.values() if x.stack}.values():
        names = set(stacking.members(stack.name))
        if names <= singles.keys():
            by_depth.setdefault(len(names), []).append(stack)
            singles = {name: x for name, x in singles.items() if name not in names}
    every = [*singles.values(), *(x for stacks in by_depth.values() for x in stacks)]
    is_plain = all(type(x.initializer) in (Normal, Constant) for x in every)
    with building(placement) as graph:
        random = RandomStream(graph.input("seed"))
        values = {name: _first_value(graph, x, random) for name, x in singles.items()}
        for stacks in by_depth.values():
            found = _first_stacks(graph, stacks, random)
            values |= {x.name: value for x, value in zip(stacks, found, strict=True)}
        step = graph.finish("initialization", {}, values)
    return replace(step, recipe=repr(every) if is_plain else None)
