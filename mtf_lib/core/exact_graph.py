"""A graph in which upstream's variables, random numbers and loops follow our rules.

`compat` hands each method here the calls of upstream's function of the same name.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from mtf_lib.compat.tensorflow import mtf, tf, tf1
from mtf_lib.core import ops, stacking
from mtf_lib.core.layout import STORED, Placement
from mtf_lib.core.microbatches import Microbatch
from mtf_lib.core.random import RandomStream
from mtf_lib.core.repeat import Iteration
from mtf_lib.core.subgraph import inputs_of, needed
from mtf_lib.core.variable import Role, Use, Variable
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import summary

Upstream = Callable[..., Any]

_ASSIGNED = {
    mtf.assign_slice: lambda _, value: value,
    mtf.assign_add_slice: mtf.add,
    mtf.assign_sub_slice: mtf.sub,
}


def _arranged_as(x: mtf.Tensor, variable: mtf.Tensor, name: str) -> mtf.Tensor:
    if set(x.shape) == set(variable.shape):
        return mtf.transpose(x, variable.shape)
    used = [mtf.Dimension(dim.name.removeprefix(STORED), dim.size) for dim in variable.shape]
    if set(x.shape) != set(used):
        raise UserError(f"Cannot assign {x.shape} to '{name}', which is {mtf.Shape(used)}.")
    return mtf.reshape(mtf.transpose(x, used), variable.shape)


def _undeclared_use(name: str) -> Use:
    """Upstream's `get_variable` cannot say what a variable is for, but its biases end alike."""
    return "vector" if name.endswith("_bias") else "matrix"


def _passes_gradients(operation: mtf.Operation) -> bool:
    return isinstance(operation, mtf.WhileLoopOperation) or bool(operation.has_gradient)


def _reached(sources: Iterable[mtf.Tensor], operations: Sequence[mtf.Operation]) -> set[mtf.Tensor]:
    """The floats that depend smoothly on `sources`, also by way of one of upstream's loops."""
    reached = set(sources)
    for operation in filter(_passes_gradients, operations):
        if not reached.isdisjoint(inputs_of(operation)):
            reached.update(y for y in operation.outputs if y.dtype.is_floating)
    return reached


def _check_no_loop_between(
    ys: Sequence[mtf.Tensor], xs: Sequence[mtf.Tensor], operations: Sequence[mtf.Operation]
) -> None:
    """Upstream's loop has no gradient, and what its body takes from around it would get none."""
    if not any(isinstance(operation, mtf.WhileLoopOperation) for operation in operations):
        return
    reached = _reached(xs, operations)
    wanted = reached.intersection(ys)
    for operation in filter(_passes_gradients, reversed(operations)):
        if wanted.isdisjoint(operation.outputs):
            continue
        if isinstance(operation, mtf.WhileLoopOperation):
            sources = {
                x.operation for op in needed(operations, operation.outputs) for x in inputs_of(op)
            }
            weights = sorted(op.name for op in sources if isinstance(op, mtf.Variable))
            raise UserError(
                f"No gradient passes through mtf.while_loop, so '{operation.name}' would keep "
                f"{summary(weights) or 'its inputs'} from learning by way of it. Write the loop "
                "in Python, or if that is meant, give its results to mtf.stop_gradient."
            )
        wanted.update(reached.intersection(operation.inputs))


class ExactGraph(mtf.Graph):
    """It has one mesh.

    Attributes:
        constants: Holds the TensorFlow tensors that are made while this is built.
        nested: The operations inside its subgraphs.
        random: What `mtf.random_uniform`, `mtf.dropout` and the like draw from.
        layer: The turn of the loop over layers that is being built, if one is.
    """

    def __init__(self, placement: Placement, constants: tf.Graph) -> None:
        super().__init__()
        self.placement, self.constants = placement, constants
        self.mesh = mtf.Mesh(self, "mesh")
        self.nested: list[mtf.Operation] = []
        self._initializers: dict[str, Any] = {}
        self._traits: dict[str, Mapping[str, Any]] = {}
        self._current_traits: Mapping[str, Any] = {}
        self.layer: Iteration | None = None
        self.microbatch: Microbatch | None = None
        self.random = RandomStream(mtf.constant(self.mesh, 0, dtype=tf.int32))
        self.global_step = tf1.placeholder(tf.int64, [], "global_step")
        constants.add_to_collection(tf1.GraphKeys.GLOBAL_STEP, self.global_step)

    @contextmanager
    def looping(self, turn: Iteration) -> Iterator[None]:
        self.layer = turn
        yield
        self.layer = None

    def declare(self, name: str, initializer: Any, **_: Any) -> SimpleNamespace:
        """Stands in for `tf.get_variable`, so that no whole copy of a variable is allocated."""
        self._initializers[name] = initializer() if isinstance(initializer, type) else initializer
        self._traits[name] = self._current_traits
        return SimpleNamespace(name=f"{name}:0")

    @contextmanager
    def declaring(self, **traits: Any) -> Iterator[None]:
        """Gives these fields of `Variable` to every variable that is made inside."""
        outer = self._current_traits
        self._current_traits = {**outer, **traits}
        try:
            yield
        finally:
            self._current_traits = outer

    def described(self, variable: mtf.Variable) -> Variable:
        """The description of one of this graph's variables."""
        name = variable.name
        defaults = {
            "role": Role.TRAINED if variable.trainable else Role.STATE,
            "use": _undeclared_use(name),
        }
        traits: dict[str, Any] = {**defaults, **self._traits[name]}
        initializer = self._initializers[name]
        return Variable(name, variable.shape, variable.slice_dtype, initializer, **traits)

    def get_variable(
        self,
        upstream: Upstream,
        mesh: mtf.Mesh,
        name: str,
        shape: Any,
        dtype: tf.DType | mtf.VariableDType | None = tf.float32,
        master_dtype: tf.DType | None = None,
        slice_dtype: tf.DType | None = None,
        activation_dtype: tf.DType | None = None,
        initializer: Any = None,
        trainable: bool = True,
        **options: Any,
    ) -> mtf.Tensor:
        """Floats are held in float32. A weight is cast first and then gathered, to send less."""
        if not isinstance(dtype, mtf.VariableDType):
            dtype = mtf.VariableDType(
                master_dtype or dtype, slice_dtype or dtype, activation_dtype or dtype
            )
        dims = held = mtf.convert_to_shape(shape).dims
        if trainable:
            names = self.placement.stored_names([dim.name for dim in dims])
            held = [mtf.Dimension(new, dim.size) for new, dim in zip(names, dims, strict=True)]
        turn = self.layer if stacking.is_stack(tf1.get_variable_scope().name) else None
        value = upstream(
            mesh,
            name,
            [turn.dim, *held] if turn else held,
            tf.float32 if dtype.slice_dtype.is_floating else dtype.slice_dtype,
            initializer=initializer,
            trainable=trainable,
            **options,
        )
        value = self._read_as(turn.of(value) if turn else value, dtype.activation_dtype)
        return value if held == dims else mtf.reshape(value, dims)

    def _read_as(self, x: mtf.Tensor, dtype: tf.DType) -> mtf.Tensor:
        if self.microbatch is None or x.dtype == dtype:
            return mtf.cast(x, dtype)
        # The devices then add their gradients up once a step, and not once a microbatch.
        return mtf.cwise(
            lambda part: tf.cast(part, dtype),
            [x],
            dtype,
            lambda _, dy: [ops.cast_before_summing(dy, x.dtype)],
            name="cast",
        )

    def take_assignments(self, first: int = 0) -> dict[str, mtf.Tensor]:
        """Removes each `mtf.assign` from operation `first` on, and gives the new values."""
        assignments = [op for op in self.operations[first:] if isinstance(op, mtf.Assign)]
        self.operations[first:] = [x for x in self.operations[first:] if x not in assignments]
        values: dict[str, mtf.Tensor] = {}
        for op in assignments:
            if op.assign_fn not in _ASSIGNED:
                raise UserError(f"'{op.name}' has an assign_fn of its own, which cannot be run.")
            for variable, x in zip(op.variables, op.inputs, strict=True):
                old = variable.value
                if self.layer and stacking.is_stack(variable.name):
                    old = self.layer.of(old)
                x = _arranged_as(mtf.cast(x, old.dtype), old, variable.name)
                values[variable.name] = _ASSIGNED[op.assign_fn](values.get(variable.name, old), x)
        return values

    def random_uniform(
        self,
        _: Upstream,
        mesh: mtf.Mesh,
        shape: Any,
        minval: float = 0,
        maxval: float | None = None,
        dtype: tf.DType = tf.float32,
        **unused: Any,
    ) -> mtf.Tensor:
        dims, width = mtf.convert_to_shape(shape).dims, (1 if maxval is None else maxval) - minval
        if dtype.is_integer:
            return ops.elementwise(
                lambda bits: tf.cast(tf.cast(bits, tf.int64) % width + minval, dtype),
                self.random.bits("uniform", dims),
                dtype=dtype,
            )
        return mtf.cast(self.random.uniform("uniform", dims) * width + minval, dtype)

    def random_normal(
        self,
        _: Upstream,
        mesh: mtf.Mesh,
        shape: Any,
        mean: float = 0.0,
        stddev: float = 1.0,
        dtype: tf.DType = tf.float32,
        **unused: Any,
    ) -> mtf.Tensor:
        dims = mtf.convert_to_shape(shape).dims
        return mtf.cast(self.random.normal("normal", dims) * stddev + mean, dtype)

    def while_loop(
        self,
        upstream: Upstream,
        cond_fn: Callable[..., mtf.Tensor],
        body_fn: Callable[..., Sequence[mtf.Tensor]],
        inputs: Sequence[mtf.Tensor],
        num_loop_vars: int | None = None,
        **options: Any,
    ) -> list[mtf.Tensor]:
        """Counts the rounds, so that each draws new random numbers."""

        def body(number: mtf.Tensor, *carried: mtf.Tensor) -> list[mtf.Tensor]:
            outer, first = self.random, len(self.operations)
            self.random = outer.keyed(number)
            found, self.random = list(body_fn(*carried)), outer
            if self.take_assignments(first):
                raise UserError("mtf.assign cannot run inside mtf.while_loop. Carry the value.")
            # Upstream would carry a pending sum over devices into the next round without taking it.
            count = len(carried)
            return [number + 1, *map(mtf.identity, found[:count]), *found[count:]]

        zero = mtf.constant(self.mesh, 0, dtype=tf.int32)
        found = upstream(lambda _, *carried: cond_fn(*carried), body, [zero, *inputs], **options)
        return found[1:][:num_loop_vars]

    def gradients(
        self,
        upstream: Upstream,
        ys: Sequence[mtf.Tensor],
        xs: Sequence[mtf.Tensor],
        grad_ys: Sequence[mtf.Tensor] | None = None,
        operations: Sequence[mtf.Operation] | None = None,
    ) -> list[mtf.Tensor | None]:
        _check_no_loop_between(ys, xs, self.operations if operations is None else operations)
        return upstream(ys, xs, grad_ys, operations)

    def depend(
        self, _: Upstream, x: mtf.Tensor, dependencies: Sequence[Any], name: str | None = None
    ) -> mtf.Tensor:
        if not all(isinstance(other, mtf.Tensor) for other in dependencies):
            raise UserError(
                "mtf.depend cannot wait for an assignment: variables change only when a step ends."
            )
        return x
