"""Values that differ from one stage of a pipeline to the next.

Inside a pipeline, every stage runs the same operations on values of its own. Such a tensor has no
dimension for the stages, so a layer's code is the same as anywhere else. The functions here take
tensors into that part of the graph and out of it, with the gradients that this needs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.dimensions import in_order
from mtf_lib.core.repeat import Iteration, LoopValues, repeat
from mtf_lib.core.stacking import LAYERS, STAGED_LAYERS
from mtf_lib.core.subgraph import ProductCall, Subgraph, Tensors, capturing, parameter


class Relabel(ops.BeforeSumming):
    """Takes each device's slice of a tensor as its slice of one with another shape."""

    def __init__(self, x: mtf.Tensor, shape: mtf.Shape) -> None:
        """Nothing is sent, so the slices of `x` and of `shape` must be equally large."""
        slice_shape = x.graph.placement.slice_shape(shape)
        super().__init__(lambda part: tf.reshape(part, slice_shape), [x], shape, x.dtype)

    def gradient(self, grad_ys: Tensors) -> list[mtf.Tensor]:
        return [relabel(in_order(grad_ys[0], self.outputs[0].shape), self.inputs[0].shape.dims)]


def relabel(x: mtf.Tensor, dims: Sequence[mtf.Dimension]) -> mtf.Tensor:
    """Each device's slice of `x`, reshaped to be its slice of a tensor of `dims`."""
    return Relabel(x, mtf.Shape(list(dims))).outputs[0]


def own_layers(stack: mtf.Tensor, *layers: mtf.Dimension) -> mtf.Tensor:
    """A stage's own part of a stack of [all layers, ...], as [*layers, ...]."""
    return relabel(stack, [*layers, *stack.shape.dims[1:]])


def all_layers(own: mtf.Tensor, layers: mtf.Dimension, leading: int = 1) -> mtf.Tensor:
    """The inverse of `own_layers`: `layers` takes the place of the first `leading` dimensions."""
    return relabel(own, [layers, *own.shape.dims[leading:]])


def unstacked(stack: mtf.Tensor) -> list[mtf.Tensor]:
    """Each layer's entry in a stack of [layers, ...], on all the stages."""
    whole = mtf.rename_dimension(stack, stack.shape[0].name, LAYERS)
    return mtf.unstack(whole, whole.shape[0])


def _stages(graph: mtf.Graph) -> mtf.Dimension:
    """A dimension with one entry on each stage."""
    return mtf.Dimension(STAGED_LAYERS, graph.placement.ways(STAGED_LAYERS))


def stage_number(mesh: mtf.Mesh) -> mtf.Tensor:
    """An int32 scalar: on each stage, its own number."""
    return own_layers(ops.indices(mesh, _stages(mesh.graph)))


def on_every_stage(x: mtf.Tensor) -> mtf.Tensor:
    """Each stage's own copy of `x`. Their gradients are added up."""
    if not x.dtype.is_floating:
        return x
    return own_layers(mtf.broadcast(x, [_stages(x.graph), *x.shape]))


def from_last_stage(x: mtf.Tensor) -> mtf.Tensor:
    """The value that `x` has on the last stage, as an ordinary tensor that all have."""
    stages = _stages(x.graph)
    return ops.last(all_layers(x, stages, leading=0), stages)


def from_previous_stage(x: mtf.Tensor) -> mtf.Tensor:
    """The value that `x` has on the stage before. The first stage gets that of the last."""
    stages = _stages(x.graph)
    return own_layers(mtf.shift(all_layers(x, stages, leading=0), 1, stages, wrap=True))


def entry_of(stack: mtf.Tensor, at: mtf.Tensor) -> mtf.Tensor:
    """`stack[at]`, for a scalar `at`. Its gradient waits for no sum over devices."""
    slice_shape = stack.graph.placement.slice_shape(stack.shape)
    shape = mtf.Shape(stack.shape.dims[1:])

    def among_zeros(dy: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
        return ops.with_entry(tf.broadcast_to(tf.zeros([], dy.dtype), slice_shape), dy, at)

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor | None]:
        placed = ops.BeforeSumming(among_zeros, [in_order(dy, shape), at], stack.shape, dy.dtype)
        return [placed.outputs[0], None]

    return ops.on_slices(
        ops.entry,
        [stack, at],
        shape,
        stack.dtype,
        name="entry",
        gradient=gradient if stack.dtype.is_floating else None,
    )


@dataclass(frozen=True)
class LayerFunction:
    """What each of a stack's layers computes, traced once for them all.

    Attributes:
        body: Takes the layer's place in the stack, the arguments, and an entry of each of `stacks`.
        layers: The first dimension of the stacks.
        stacks: The layers' variables.
    """

    body: Subgraph
    layers: mtf.Dimension
    stacks: Tensors

    @classmethod
    def trace(
        cls, mesh: mtf.Mesh, layers: mtf.Dimension, fn: Callable[..., Tensors], *like: mtf.Tensor
    ) -> "LayerFunction":
        """Calls `fn` on parameters shaped as `like`. The variables that it declares are stacked."""
        layer = Iteration(mesh, layers)
        arguments = [parameter(x) for x in like]

        def parameters() -> Tensors:
            return [layer.index, *arguments, *layer.slices.values()]

        with capturing(mesh.graph, parameters) as operations, mesh.graph.looping(layer):
            outputs = list(fn(*arguments))
        return cls(Subgraph(parameters(), outputs, operations), layers, list(layer.slices))

    @property
    def closed_body(self) -> Subgraph:
        """The body, with the tensors that it captures as further parameters."""
        return Subgraph(self.body.inputs, self.body.outputs, self.body.every_operation)

    def for_each_layer(self, *arguments: mtf.Tensor) -> Tensors:
        """Maps stacks of [layers, ...] to stacks of results. Each stage does its own layers."""
        mesh = self.body.parameters[0].mesh
        stages = mesh.graph.placement.ways(self.layers.name)
        own = mtf.Dimension("_own_layers", self.layers.size // stages)
        stacks = [own_layers(x, own) for x in (*arguments, *self.stacks)]
        first_layer = stage_number(mesh) * own.size if stages > 1 else 0
        shared = [on_every_stage(x) if stages > 1 else x for x in self.body.captured]

        def one_layer(layer: Iteration, _: Tensors) -> LoopValues:
            inputs = [layer.index + first_layer, *map(layer.of, stacks), *shared]
            return LoopValues(stacked=ProductCall(self.closed_body, inputs).outputs)

        return [all_layers(y, self.layers) for y in repeat(mesh, own, one_layer).stacked]
