"""Declaring variables, and the step that gives them their first values."""

import fnmatch
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from mtf_lib.core.compat import mtf, tf, tf1
from mtf_lib.core.errors import UserError, as_list, suggest
from mtf_lib.core.layout import Placement
from mtf_lib.core.random import RandomStream
from mtf_lib.core.step import Step, Variable, building

# The scope of weights that a model needs only to be trained.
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


def weight(
    mesh: mtf.Mesh,
    name: str,
    dims: Sequence[mtf.Dimension],
    initializer: Initializer,
    dtype: tf.DType = tf.float32,
) -> mtf.Tensor:
    """A trainable float32 variable, read as `dtype`. Asking for a name again shares it."""
    names = mesh.graph.placement.stored_names([dim.name for dim in dims])
    stored = [mtf.Dimension(new, dim.size) for new, dim in zip(names, dims, strict=True)]
    value = mtf.cast(mtf.get_variable(mesh, name, stored, initializer=initializer), dtype)
    return value if stored == list(dims) else mtf.reshape(value, dims)


def untrained(
    mesh: mtf.Mesh, name: str, dims: Sequence[mtf.Dimension], initializer: Initializer
) -> mtf.Tensor:
    """A float32 variable that only a step's updates change. `x.operation.name` is its key."""
    return mtf.get_variable(mesh, name, list(dims), initializer=initializer, trainable=False)


def scoped_name(name: str) -> str:
    return f"{tf1.get_variable_scope().name}/{name}".lstrip("/")


def matching(setting: str, patterns: object, names: Sequence[str]) -> set[str]:
    """The variables that any pattern names, itself or through a scope above them."""
    found: set[str] = set()
    for pattern in as_list(setting, patterns):
        matched = fnmatch.filter(names, pattern) + fnmatch.filter(names, f"{pattern.rstrip('/')}/*")
        if not matched:
            scopes = ", ".join(sorted({name.split("/")[0] for name in names}))
            raise UserError(
                f"{setting} '{pattern}' matches no variable.{suggest(pattern, names)} Names "
                f"begin with: {scopes}."
            )
        found.update(matched)
    return found


def initial_values(placement: Placement, variables: Iterable[Variable]) -> Step:
    """A step that takes `seed` and updates each variable to its first value, already split."""
    with building(placement) as graph:
        random = RandomStream(graph.input("seed"))
        values = {}
        for variable in variables:
            if not isinstance(variable.initializer, Initializer):
                raise UserError(
                    f"Variable '{variable.name}' needs the initializer mtf_lib.Normal or "
                    "mtf_lib.Constant. TensorFlow's would depend on the layout."
                )
            value = variable.initializer(graph.mesh, variable, random)
            values[variable.name] = mtf.cast(value, variable.dtype)
        return graph.finish("initialization", {}, values)
