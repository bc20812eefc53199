"""A step is a pure function of inputs and variables, held as a `mesh_tensorflow` graph."""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from mtf_lib.compat.tensorflow import mtf, tf, tf1
from mtf_lib.core import stacking
from mtf_lib.core.custom_gradient import CustomGradient
from mtf_lib.core.exact_graph import ExactGraph
from mtf_lib.core.layout import Placement
from mtf_lib.core.ops import GivenGradient
from mtf_lib.core.stacking import CannotLoop
from mtf_lib.core.subgraph import SubgraphOperation
from mtf_lib.core.variable import Variable
from mtf_lib.core.weight_settings import WeightSettings
from mtf_lib.system.errors import UserError
from mtf_lib.system.own_settings import is_ours

# Operations whose inputs and outputs need not meet on a device.
_NON_LOCAL = (
    mtf.ReshapeOperation,
    mtf.WhileLoopOperation,
    SubgraphOperation,
    GivenGradient,
    CustomGradient,
)


@dataclass(frozen=True)
class Step:
    """A finished graph, which a runner can compile and run.

    Attributes:
        outputs: What it returns, whole on every device.
        updates: New values for variables, which stay split.
        held: The variables as the graph reads and updates them, some of them in stacks.
        recipe: All that the graph was made from but the placement, if no user's code has a part.
    """

    name: str
    graph: "StepGraph"
    outputs: Mapping[str, mtf.Tensor]
    updates: Mapping[str, mtf.Tensor]
    held: Mapping[str, Variable]
    recipe: str | None = None

    def made_from(self, *settings: object) -> "Step":
        """This step with `settings` as its recipe, unless they hold any code of the user's."""
        facts = self.graph.weight_settings, settings
        return replace(self, recipe=repr(facts)) if is_ours(facts) else self

    @property
    def inputs(self) -> Mapping[str, mtf.Tensor]:
        """The tensors that a runner must feed, by name."""
        return self.graph.inputs

    @functools.cached_property
    def variables(self) -> Mapping[str, Variable]:
        """The step's variables by checkpoint name. Those in stacks are listed layer by layer."""
        variables: dict[str, Variable] = {}
        members = (x.members for x in self.held.values())
        for _, of_one_loop in itertools.groupby(members, len):
            for of_one_layer in zip(*of_one_loop, strict=True):
                variables |= {x.name: x for x in of_one_layer}
        return variables

    @property
    def updated(self) -> set[str]:
        """The names of the variables that the step changes, with stacked ones listed per layer."""
        return {member for name in self.updates for member in stacking.members(name)}


class Input(mtf.Operation):
    """The placeholder for the array that a runner feeds under `key`."""

    def __init__(self, mesh: mtf.Mesh, key: str, shape: mtf.Shape, dtype: tf.DType) -> None:
        """An operation with no inputs, whose output is the array that is fed under `key`."""
        super().__init__([], mesh, name="input")
        self._key = key
        self._outputs = [mtf.Tensor(self, shape, dtype)]

    def lower(self, lowering: mtf.Lowering) -> None:
        """Binds the output to the per-device slices fed to the step under this input's key."""
        lowering.set_tensor_lowering(self.outputs[0], lowering.mesh_impl(self).inputs[self._key])


def _check_sizes(op: mtf.Operation) -> None:
    """Raises if `op`'s inputs give one dimension two sizes, which mtf would silently broadcast."""
    sizes: dict[str, int] = {}
    input_dims = [dim for x in op.inputs for dim in x.shape]
    for name, size in input_dims:
        if sizes.setdefault(name, size) != size:
            raise UserError(
                f"Dimension '{name}' has the sizes {sizes[name]} and {size} in '{op.name}', whose "
                f"inputs are {' and '.join(str(x.shape) for x in op.inputs)}."
            )


def _check_stacks_hold_their_members_alone(names: Collection[str]) -> None:
    """Raises if a layer's variable is in `names` both by itself and within a stack of layers.

    A stack, such as `block_0..3..1/query`, is how a loop over layers holds their weights.
    """
    for stack in filter(stacking.is_stack, names):
        for member in stacking.members(stack):
            if member in names:
                raise CannotLoop(
                    f"'{member}' is used both inside and outside a Stack.loop or a pipeline."
                )


class StepGraph(ExactGraph):
    """The graph of one step while it is built. Get one from `building`."""

    def __init__(self, placement: Placement, constants: tf.Graph) -> None:
        """An empty graph. `inputs` will hold the tensors that a runner feeds, by key."""
        super().__init__(placement, constants)
        self.inputs: dict[str, mtf.Tensor] = {}

    def input(
        self, name: str, dims: Sequence[mtf.Dimension] = (), dtype: tf.DType = tf.int32
    ) -> mtf.Tensor:
        """Adds an input to the step, and gives its tensor."""
        self.inputs[name] = Input(self.mesh, name, mtf.Shape(dims), dtype).outputs[0]
        return self.inputs[name]

    def finish(
        self,
        name: str,
        outputs: Mapping[str, mtf.Tensor],
        updates: Mapping[str, mtf.Tensor] | None = None,
    ) -> Step:
        """Validates the layout against the whole graph, and returns the finished `Step`.

        `outputs` are gathered whole onto every device. `updates` maps variable names to new values,
        which stay split. Any `mtf.assign` still in the graph is dropped.
        """
        whole = {key: mtf.anonymize(x) if x.shape.dims else x for key, x in outputs.items()}
        self.take_assignments()  # As in TensorFlow, one that nothing asks for does not run.
        held = {x.name: self.described(x) for x in self.all_variables}
        self._check_layout()
        _check_stacks_hold_their_members_alone(held)
        return Step(name, self, whole, updates or {}, held)

    @property
    def meetings(self) -> list[tuple[mtf.Dimension, ...]]:
        """The groups of dimensions that occur together in one tensor or one device-local operation.

        No two dimensions of a group may be split over the same mesh axis.
        """
        operations = self.operations + self.nested
        shapes = [tuple(x.shape) for op in operations for x in op.outputs]
        for op in operations:
            if not isinstance(op, _NON_LOCAL):
                by_name = {dim.name: dim for x in op.inputs + op.outputs for dim in x.shape}
                shapes.append(tuple(by_name.values()))
        return list(dict.fromkeys(shapes))

    def _check_layout(self) -> None:
        """Refuses a layout that some operation cannot run under, and sizes that do not match."""
        self.placement.check_shapes(self.meetings)
        for op in self.operations + self.nested:
            if isinstance(op, mtf.EinsumOperation | mtf.BinaryOpWithBroadcasting):
                _check_sizes(op)
            wrongly_split = [name for name in op.unsplittable_dims if self.placement.axes(name)]
            if wrongly_split:
                raise UserError(
                    f"Layout '{self.placement.layout}' splits the dimension '{wrongly_split[0]}', "
                    f"which '{op.name}' needs whole."
                )

    @property
    def dimension_names(self) -> set[str]:
        """The names of all the dimensions in the graph."""
        return {dim.name for shape in self.meetings for dim in shape}


@contextmanager
def building(
    placement: Placement, weights: WeightSettings = WeightSettings()
) -> Iterator[StepGraph]:
    """Yields an empty graph to build a step in, split as `placement` (mesh and layout) says.

    `weights` are the model's `weight_settings`. Variable scopes start afresh, so the same model
    gets the same variable names in every step.
    """
    with tf.Graph().as_default() as constants:
        graph = StepGraph(placement, constants)
        graph.weight_settings = weights
        with tf1.variable_scope("", custom_getter=graph.declare):
            yield graph
