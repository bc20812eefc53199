"""A step is a pure function of inputs and variables, held as a `mesh_tensorflow` graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from mtf_lib.core.compat import mtf, tf, tf1
from mtf_lib.core.errors import UserError
from mtf_lib.core.layout import Placement


@dataclass(frozen=True)
class Variable:
    """What a runner needs to create, save or restore one variable."""

    name: str
    shape: mtf.Shape
    dtype: tf.DType
    initializer: Callable[..., mtf.Tensor]
    trainable: bool


@dataclass(frozen=True)
class Step:
    """Outputs are whole on every device. Updates are new values for variables, and stay split."""

    name: str
    graph: "StepGraph"
    outputs: Mapping[str, mtf.Tensor]
    updates: Mapping[str, mtf.Tensor]

    @property
    def inputs(self) -> Mapping[str, mtf.Tensor]:
        return self.graph.inputs

    @property
    def variables(self) -> Mapping[str, Variable]:
        return self.graph.variables


class _Input(mtf.Operation):
    def __init__(self, mesh: mtf.Mesh, key: str, shape: mtf.Shape, dtype: tf.DType) -> None:
        super().__init__([], mesh, name="input")
        self._key = key
        self._outputs = [mtf.Tensor(self, shape, dtype)]

    def lower(self, lowering: mtf.Lowering) -> None:
        lowering.set_tensor_lowering(self.outputs[0], lowering.mesh_impl(self).inputs[self._key])


class StepGraph(mtf.Graph):
    """The graph of one step while it is built. Get one from `building`."""

    def __init__(self, placement: Placement, constants: tf.Graph) -> None:
        super().__init__()
        self.placement = placement
        self.constants = constants
        self.mesh = mtf.Mesh(self, "mesh")
        self.inputs: dict[str, mtf.Tensor] = {}
        self.variables: dict[str, Variable] = {}
        self._declared: dict[str, Any] = {}

    def input(
        self, name: str, dims: Sequence[mtf.Dimension] = (), dtype: tf.DType = tf.int32
    ) -> mtf.Tensor:
        self.inputs[name] = _Input(self.mesh, name, mtf.Shape(dims), dtype).outputs[0]
        return self.inputs[name]

    def declare(self, name: str, initializer: Any, **_: Any) -> SimpleNamespace:
        """Stands in for `tf.get_variable`, so that no whole copy of a variable is allocated."""
        self._declared[name] = initializer
        return SimpleNamespace(name=f"{name}:0")

    def finish(
        self,
        name: str,
        outputs: Mapping[str, mtf.Tensor],
        updates: Mapping[str, mtf.Tensor] | None = None,
    ) -> Step:
        """Checks the layout against the whole graph, and returns the step."""
        whole = {key: mtf.anonymize(x) if x.shape.dims else x for key, x in outputs.items()}
        self.variables = {
            v.name: Variable(v.name, v.shape, v.slice_dtype, self._declared[v.name], v.trainable)
            for v in self.all_variables
        }
        self._check_layout()
        return Step(name, self, whole, updates or {})

    def _check_layout(self) -> None:
        shapes = {tuple(x.shape): None for op in self.operations for x in op.outputs}
        for op in self.operations:
            if not isinstance(op, mtf.ReshapeOperation | mtf.WhileLoopOperation):
                # An operation's inputs and outputs meet on a device, so they share the mesh.
                met = {dim.name: dim for x in op.inputs + op.outputs for dim in x.shape}
                shapes[tuple(met.values())] = None
        self.placement.check_shapes(shapes)
        for op in self.operations:
            for name in filter(self.placement.axes, op.unsplittable_dims):
                raise UserError(
                    f"Layout '{self.placement.layout}' splits the dimension '{name}', "
                    f"which '{op.name}' needs whole."
                )

    @property
    def dimension_names(self) -> set[str]:
        return {dim.name for op in self.operations for x in op.outputs for dim in x.shape}


@contextmanager
def building(placement: Placement) -> Iterator[StepGraph]:
    """Opens the graph of a new step. Variable scopes start afresh, so names repeat in each."""
    with tf.Graph().as_default() as constants:
        graph = StepGraph(placement, constants)
        with tf1.variable_scope("", custom_getter=graph.declare):
            yield graph
