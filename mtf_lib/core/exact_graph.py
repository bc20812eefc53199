"""A graph in which upstream's variables, random numbers and loops follow our rules.

`compat` hands each method that takes `upstream` the calls of upstream's function of the same name.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

from mtf_lib.compat.tensorflow import mtf, tf, tf1
from mtf_lib.core import ops, stacking
from mtf_lib.core.layout import STORED, Placement
from mtf_lib.core.microbatches import Microbatch
from mtf_lib.core.random import RandomStream
from mtf_lib.core.repeat import Iteration
from mtf_lib.core.subgraph import Tensors, inputs_of, needed_operations, passes_gradients
from mtf_lib.core.variable import Role, Use, Variable
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import summarize_names

Upstream = Callable[..., Any]

# For each of upstream's kinds of assignment, the new value from the old one and the given one.
_NEW_VALUE = {
    mtf.assign_slice: lambda _, value: value,
    mtf.assign_add_slice: mtf.add,
    mtf.assign_sub_slice: mtf.sub,
}


def _in_shape_of_variable(x: mtf.Tensor, variable: mtf.Tensor, name: str) -> mtf.Tensor:
    """A value that is assigned, with the order and the stored dimensions of its variable."""
    if set(x.shape) == set(variable.shape):
        return mtf.transpose(x, variable.shape)
    declared = [mtf.Dimension(dim.name.removeprefix(STORED), dim.size) for dim in variable.shape]
    if set(x.shape) != set(declared):
        raise UserError(f"Cannot assign {x.shape} to '{name}', which is {mtf.Shape(declared)}.")
    return mtf.reshape(mtf.transpose(x, declared), variable.shape)


def _guess_use(name: str) -> Use:
    """What a variable is for, by its name, since upstream's `get_variable` cannot say."""
    return "vector" if name.endswith("_bias") else "matrix"


def _differentiable_from(
    sources: Iterable[mtf.Tensor], operations: Sequence[mtf.Operation]
) -> set[mtf.Tensor]:
    """The floats that depend smoothly on `sources`, also by way of `mtf.while_loop`."""
    reached = set(sources)
    for operation in filter(passes_gradients, operations):
        if not reached.isdisjoint(inputs_of(operation)):
            reached.update(y for y in operation.outputs if y.dtype.is_floating)
    return reached


def _variables_behind(outputs: Tensors, operations: Sequence[mtf.Operation]) -> list[str]:
    """The sorted names of the variables that `outputs` are computed from."""
    ancestors = needed_operations(operations, outputs)
    producers = {x.operation for op in ancestors for x in inputs_of(op)}
    return sorted(op.name for op in producers if isinstance(op, mtf.Variable))


def _check_no_while_loop_between(
    ys: Tensors, xs: Tensors, operations: Sequence[mtf.Operation]
) -> None:
    """Refuses a gradient that would have to pass `mtf.while_loop`, which would silently drop it."""
    if not any(isinstance(operation, mtf.WhileLoopOperation) for operation in operations):
        return
    reached = _differentiable_from(xs, operations)
    on_path = reached.intersection(ys)
    for operation in filter(passes_gradients, reversed(operations)):
        if on_path.isdisjoint(operation.outputs):
            continue
        if isinstance(operation, mtf.WhileLoopOperation):
            weights = _variables_behind(operation.outputs, operations)
            raise UserError(
                f"No gradient passes through mtf.while_loop, so '{operation.name}' would keep "
                f"{summarize_names(weights) or 'its inputs'} from learning by way of it. Write "
                "the loop in Python, or if that is meant, give its results to mtf.stop_gradient."
            )
        on_path.update(reached.intersection(operation.inputs))


class ExactGraph(mtf.Graph):
    """A graph of one mesh, whose results do not depend on the layout.

    Attributes:
        constants: Holds the TensorFlow tensors that are made while this is built.
        nested: The operations inside its subgraphs.
        random: What `mtf.random_uniform`, `mtf.dropout` and the like draw from.
        layer: The iteration of the loop over layers, while its body is being built.
        scan_indices: The index of each scan whose step is being built, outermost first.
        microbatch: The microbatch, while what is computed for it is being built.
    """

    def __init__(self, placement: Placement, constants: tf.Graph) -> None:
        """An empty graph with one mesh, whose tensors will be split as `placement` says.

        `constants` is the TensorFlow graph for tensors made on the way. It gets a placeholder as
        its global step, for code that asks TensorFlow for that.
        """
        super().__init__()
        self.placement = placement
        self.constants = constants
        self.mesh = mtf.Mesh(self, "mesh")
        self.nested: list[mtf.Operation] = []
        self._initializers: dict[str, Any] = {}
        self._traits: dict[str, Mapping[str, Any]] = {}
        self._current_traits: Mapping[str, Any] = {}
        self._barred_from_variables: str | None = None
        self.layer: Iteration | None = None
        self.scan_indices: tuple[mtf.Tensor, ...] = ()
        self.microbatch: Microbatch | None = None
        self.random = RandomStream(mtf.constant(self.mesh, 0, dtype=tf.int32))
        self.global_step = tf1.placeholder(tf.int64, [], "global_step")
        constants.add_to_collection(tf1.GraphKeys.GLOBAL_STEP, self.global_step)

    @contextmanager
    def inside_loops(
        self, layer: Iteration | None, scan_indices: tuple[mtf.Tensor, ...]
    ) -> Iterator[None]:
        """Sets the attributes `layer` and `scan_indices` for the operations made inside."""
        outer_layer = self.layer
        outer_indices = self.scan_indices
        self.layer = layer
        self.scan_indices = scan_indices
        try:
            yield
        finally:
            self.layer = outer_layer
            self.scan_indices = outer_indices

    def looping(self, iteration: Iteration) -> AbstractContextManager[None]:
        """The context in which the body of a loop over layers is built."""
        return self.inside_loops(iteration, self.scan_indices)

    def scanning(self, iteration: Iteration) -> AbstractContextManager[None]:
        """The context in which the step of a scan is built."""
        return self.inside_loops(self.layer, (*self.scan_indices, iteration.index))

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

    @contextmanager
    def refusing_variables(self, subject: str) -> Iterator[None]:
        """Makes it an error to declare a variable inside. Its message begins with `subject`."""
        outer = self._barred_from_variables
        self._barred_from_variables = subject
        try:
            yield
        finally:
            self._barred_from_variables = outer

    def described(self, variable: mtf.Variable) -> Variable:
        """The description of one of this graph's variables."""
        name = variable.name
        defaults = {
            "role": Role.TRAINED if variable.trainable else Role.STATE,
            "use": _guess_use(name),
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
        """Declares a variable, or finds it again, and gives its value as a layer uses it.

        Floats are held in float32, and weights split as the layout's `stored.` rules say. In a
        loop over layers, the variable is a stack, and the value is this layer's entry.
        """
        if self._barred_from_variables:
            raise UserError(
                f"{self._barred_from_variables} declares '{name}', which would be a new weight. "
                "Declare weights outside, and pass them as positional arguments."
            )
        if not isinstance(dtype, mtf.VariableDType):
            dtype = mtf.VariableDType(
                master_dtype or dtype, slice_dtype or dtype, activation_dtype or dtype
            )
        dims = mtf.convert_to_shape(shape).dims
        stored_dims = dims
        if trainable:
            stored_names = self.placement.stored_names([dim.name for dim in dims])
            stored_dims = list(map(mtf.Dimension, stored_names, (dim.size for dim in dims)))
        layer = self.layer if stacking.is_stack(tf1.get_variable_scope().name) else None
        value = upstream(
            mesh,
            name,
            [layer.dim, *stored_dims] if layer else stored_dims,
            tf.float32 if dtype.slice_dtype.is_floating else dtype.slice_dtype,
            initializer=initializer,
            trainable=trainable,
            **options,
        )
        # It is cast first and then gathered, to send less.
        value = self._cast_variable(layer.of(value) if layer else value, dtype.activation_dtype)
        return value if stored_dims == dims else mtf.reshape(value, dims)

    def _cast_variable(self, x: mtf.Tensor, dtype: tf.DType) -> mtf.Tensor:
        """Casts a variable's value to the type in which it is used."""
        is_used_repeatedly = self.microbatch is not None or self.scan_indices
        if not is_used_repeatedly or x.dtype == dtype:
            return mtf.cast(x, dtype)
        # The devices then add their gradients up once, after all the microbatches or the scan.
        return mtf.cwise(
            lambda part: tf.cast(part, dtype),
            [x],
            dtype,
            lambda _, dy: [ops.cast_before_summing(dy, x.dtype)],
            name="cast",
        )

    def take_assignments(self, first: int = 0) -> dict[str, mtf.Tensor]:
        """Removes each `mtf.assign` from operation `first` on, and gives the new values by name."""
        assignments = [op for op in self.operations[first:] if isinstance(op, mtf.Assign)]
        self.operations[first:] = [op for op in self.operations[first:] if op not in assignments]
        new_values: dict[str, mtf.Tensor] = {}
        for op in assignments:
            if op.assign_fn not in _NEW_VALUE:
                raise UserError(f"'{op.name}' has an assign_fn of its own, which cannot be run.")
            for variable, given in zip(op.variables, op.inputs, strict=True):
                old = variable.value
                if self.layer and stacking.is_stack(variable.name):
                    old = self.layer.of(old)
                given = _in_shape_of_variable(mtf.cast(given, old.dtype), old, variable.name)
                latest = new_values.get(variable.name, old)
                new_values[variable.name] = _NEW_VALUE[op.assign_fn](latest, given)
        return new_values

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
        """Uniform floats or integers from `minval` up to `maxval`, drawn from `self.random`."""
        dims = mtf.convert_to_shape(shape).dims
        width = (1 if maxval is None else maxval) - minval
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
        """Normal values, drawn from `self.random`."""
        dims = mtf.convert_to_shape(shape).dims
        return mtf.cast(self.random.normal("normal", dims) * stddev + mean, dtype)

    def while_loop(
        self,
        upstream: Upstream,
        cond_fn: Callable[..., mtf.Tensor],
        body_fn: Callable[..., Tensors],
        inputs: Tensors,
        num_loop_vars: int | None = None,
        **options: Any,
    ) -> list[mtf.Tensor]:
        """Upstream's loop, with a count of its iterations, so that each draws new numbers."""

        def condition(_: mtf.Tensor, *carried: mtf.Tensor) -> mtf.Tensor:
            return cond_fn(*carried)

        def body(index: mtf.Tensor, *carried: mtf.Tensor) -> list[mtf.Tensor]:
            """Runs `body_fn` with random numbers of this iteration's own, and counts it."""
            outer_random = self.random
            first_operation = len(self.operations)
            self.random = outer_random.keyed(index)
            results = list(body_fn(*carried))
            self.random = outer_random
            if self.take_assignments(first_operation):
                raise UserError("mtf.assign cannot run inside mtf.while_loop. Carry the value.")
            new_carried = results[: len(carried)]
            accumulated = results[len(carried) :]
            # Without the identity, upstream would carry a pending sum over devices on, untaken.
            return [index + 1, *map(mtf.identity, new_carried), *accumulated]

        zero = mtf.constant(self.mesh, 0, dtype=tf.int32)
        _, *outputs = upstream(condition, body, [zero, *inputs], **options)
        return outputs[:num_loop_vars]

    def gradients(
        self,
        upstream: Upstream,
        ys: Tensors,
        xs: Tensors,
        grad_ys: Tensors | None = None,
        operations: Sequence[mtf.Operation] | None = None,
    ) -> list[mtf.Tensor | None]:
        """Upstream's gradients, unless one would be lost in `mtf.while_loop`."""
        _check_no_while_loop_between(ys, xs, self.operations if operations is None else operations)
        return upstream(ys, xs, grad_ys, operations)

    def depend(
        self, _: Upstream, x: mtf.Tensor, dependencies: Sequence[Any], name: str | None = None
    ) -> mtf.Tensor:
        """Gives `x` itself: a step has no side effects, so there is nothing to wait for."""
        if not all(isinstance(other, mtf.Tensor) for other in dependencies):
            raise UserError(
                "mtf.depend cannot wait for an assignment: variables change only when a step ends."
            )
        return x
