"""A graph that declares variables, and knows which loops enclose what is being built."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from mtf_lib.compat.tensorflow import mtf, tf, tf1
from mtf_lib.core import ops, stacking
from mtf_lib.core.layout import Placement
from mtf_lib.core.microbatches import Microbatch
from mtf_lib.core.pipeline import Pipeline
from mtf_lib.core.products import Precision
from mtf_lib.core.random import RandomStream
from mtf_lib.core.repeat import Iteration
from mtf_lib.core.replacing_graph import ReplacingGraph, Upstream
from mtf_lib.core.variable import Role, Use, Variable
from mtf_lib.core.weight_settings import WeightSettings
from mtf_lib.system.errors import UserError
from mtf_lib.system.own_settings import is_ours


def _guess_use(name: str) -> Use:
    """Guesses from a variable's name whether it is a bias ('vector') or a weight 'matrix'.

    This is the default for variables from plain `mtf.get_variable`, which has no way to say.
    """
    return "vector" if name.endswith("_bias") else "matrix"


@dataclass(frozen=True, eq=False)
class Routine:
    """One occurrence of a computation that recurs. `settings` tell it from those of other kinds."""

    settings: str


class ExactGraph(ReplacingGraph):
    """A graph of one mesh, whose results do not depend on the layout.

    Attributes:
        constants: Holds the TensorFlow tensors that are made while this is built.
        nested: The operations inside its subgraphs.
        random: What `mtf.random_uniform`, `mtf.dropout` and the like draw from.
        layer: The iteration of the loop over layers, while its body is being built.
        scan_indices: The index of each scan whose step is being built, outermost first.
        weight_settings: Which matrices are narrow or adapted, in the model that is being built.
        applies_adapters: False while LoRA's base is built by itself, as a reference.
        microbatch: The microbatch, while what is computed for it is being built.
        precision: What its products and sums give up for speed.
        pipelines: Those that have been built in it.
        routines: For each operation that was built under `routine`, which one it belongs to.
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
        self.precision = Precision()
        self.pipelines: list[Pipeline] = []
        self.routines: dict[mtf.Operation, Routine] = {}
        self.weight_settings = WeightSettings()
        self.applies_adapters = True
        self._model_scope = ""
        self.random = RandomStream(mtf.constant(self.mesh, 0, dtype=tf.int32))
        self.global_step = tf1.placeholder(tf.int64, [], "global_step")
        constants.add_to_collection(tf1.GraphKeys.GLOBAL_STEP, self.global_step)

    @contextmanager
    def inside_loops(
        self, layer: Iteration | None, scan_indices: tuple[mtf.Tensor, ...]
    ) -> Iterator[None]:
        """Records which loops enclose the operations built in this context.

        `layer` is the iteration of the loop over layers, if any, and `scan_indices` has the index
        of each enclosing scan. Variables and random draws read them.
        """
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
        """The context for building the body of a loop over layers, whose `iteration` is given.

        Inside, per-layer variables and random draws are those of the iteration's layer.
        """
        return self.inside_loops(iteration, self.scan_indices)

    def scanning(self, iteration: Iteration) -> AbstractContextManager[None]:
        """The context for building a scan's step, in which random draws depend on its index."""
        return self.inside_loops(self.layer, (*self.scan_indices, iteration.index))

    @contextmanager
    def routine(self, *settings: object) -> Iterator[None]:
        """Marks what is built inside as a computation that recurs, such as one block's.

        A runner may then lower it once for all those with equal `settings` and shapes. So nothing
        else, such as a variable's name, may decide what it computes. A user's code is not marked.
        """
        first_operation = len(self.operations)
        yield
        if is_ours(settings):
            routine = Routine(repr(settings))
            self.routines.update(dict.fromkeys(self.operations[first_operation:], routine))

    def declare(self, name: str, initializer: Any, **_: Any) -> SimpleNamespace:
        """A custom getter for `tf.get_variable` that records the initializer and allocates nothing.

        It also records the `Variable` fields set by `declaring`. Returns a stub with only a name,
        so that no whole copy of the variable exists.
        """
        self._initializers[name] = initializer() if isinstance(initializer, type) else initializer
        self._traits[name] = self._current_traits
        return SimpleNamespace(name=f"{name}:0")

    @contextmanager
    def declaring(self, **traits: Any) -> Iterator[None]:
        """Tags every variable declared in this context with `traits`, such as `role` or `use`.

        The keywords are fields of `Variable`. Those of an inner context override an outer one's.
        """
        outer = self._current_traits
        self._current_traits = {**outer, **traits}
        try:
            yield
        finally:
            self._current_traits = outer

    def has_trait(self, name: str) -> bool:
        """Whether `declaring` has turned that field of `Variable` on, for what is declared now."""
        return bool(self._current_traits.get(name))

    @contextmanager
    def holding_weights_as(self, settings: WeightSettings) -> Iterator[None]:
        """Gives a further model, built inside and under the current scope, its own `settings`."""
        outer = self.weight_settings, self._model_scope
        self.weight_settings = settings
        self._model_scope = f"{tf1.get_variable_scope().name}/"
        try:
            yield
        finally:
            self.weight_settings, self._model_scope = outer

    def name_in_model(self, name: str) -> str:
        """What a variable that is declared now as `name` is called in its model's checkpoints."""
        scoped = f"{tf1.get_variable_scope().name}/{name}"
        return scoped.removeprefix(self._model_scope).lstrip("/")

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
        """Builds our `Variable` record (shape, initializer, role, use) for an `mtf.Variable`."""
        name = variable.name
        untrained_role = Role.NARROW if self._traits[name].get("narrow") else Role.STATE
        defaults = {
            "role": Role.TRAINED if variable.trainable else untrained_role,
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
        """Replaces `mtf.get_variable`: declares or reuses a variable, and returns its value.

        `upstream` is the original function. Floats are held in float32, unless they are narrow,
        and returned in the activation type. A layout's `stored.` rules slice a weight further in
        storage, and it is gathered here. In a loop over layers, one variable stacks all the layers'
        weights, and the current layer's entry is returned.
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
        is_narrow = self.has_trait("narrow")
        stored_dims = self._stored_dims(dims, is_narrow) if trainable or is_narrow else dims
        is_widened = dtype.slice_dtype.is_floating and not is_narrow
        layer = self.layer if stacking.is_stack(tf1.get_variable_scope().name) else None
        value = upstream(
            mesh,
            name,
            [layer.dim, *stored_dims] if layer else stored_dims,
            tf.float32 if is_widened else dtype.slice_dtype,
            initializer=initializer,
            trainable=trainable,
            **options,
        )
        # It is cast first and then gathered, to send less.
        value = self._cast_variable(layer.of(value) if layer else value, dtype.activation_dtype)
        return value if stored_dims == dims else mtf.reshape(value, dims)

    def _stored_dims(self, dims: list[mtf.Dimension], is_narrow: bool) -> list[mtf.Dimension]:
        """A weight's dimensions in storage, renamed where a layout's `stored.` rule splits them.

        A narrow weight has fewer tiles than values, and stays as it is if those cannot be split.
        """
        names = self.placement.stored_names([dim.name for dim in dims])
        stored = [mtf.Dimension(name, dim.size) for name, dim in zip(names, dims, strict=True)]
        is_uneven = any(dim.size % self.placement.ways(dim.name) for dim in stored)
        return dims if is_narrow and is_uneven else stored

    def _cast_variable(self, x: mtf.Tensor, dtype: tf.DType) -> mtf.Tensor:
        """Casts a variable's value `x` to the activation type `dtype`.

        In a microbatch or a scan, the cast's gradient does not force an all-reduce, so that a
        single one after the loop is enough.
        """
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
