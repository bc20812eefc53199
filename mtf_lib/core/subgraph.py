"""A part of a graph as a function, which can be lowered many times and differentiated.

Recomputing a block is lowering its operations again. The model's code runs only once, so both
passes have the same variables and the same random numbers.
"""

import collections
import copy
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from mtf_lib.compat import mesh_fields
from mtf_lib.compat.tensorflow import mtf, tf

Tensors = Sequence[mtf.Tensor]


class Parameter(mtf.Operation):
    """The placeholder for one argument of a subgraph. It is in no graph, and is never lowered."""

    def __init__(self, source: mtf.Tensor, shape: mtf.Shape, dtype: tf.DType) -> None:
        """A placeholder for an argument of a subgraph (a traced function), modelled on `source`.

        It removes itself from the graph's operations, since each call supplies its value.
        """
        super().__init__([], source.mesh, name="parameter")
        self.graph.operations.pop()
        self._inputs = [source]  # `mtf.assign` finds its variable through inputs.
        self._outputs = [mtf.Tensor(self, shape, dtype)]


def parameter(
    like: mtf.Tensor, shape: mtf.Shape | None = None, dtype: tf.DType | None = None
) -> mtf.Tensor:
    """A placeholder tensor for an argument of a subgraph: a traced function or a loop's body.

    Its shape and type are those of `like`, unless others are given.
    """
    return Parameter(like, like.shape if shape is None else shape, dtype or like.dtype).outputs[0]


class Hoisted(mtf.Operation):
    """Marks its input to be computed outside any subgraph whose parameters it does not need."""

    def __init__(self, x: mtf.Tensor) -> None:
        """An identity that marks `x` to be moved out of a loop or traced function, if possible."""
        super().__init__([x], name="hoisted")
        self._outputs = [mtf.Tensor(self, x.shape, x.dtype)]

    def gradient(self, grad_ys: Tensors) -> Tensors:
        return grad_ys

    def lower(self, lowering: mtf.Lowering) -> None:
        """Lowers to an identity: the output reuses the per-device tensors of the input."""
        lowering.set_tensor_lowering(self.outputs[0], lowering.tensors[self.inputs[0]])


def inputs_of(operation: mtf.Operation) -> list[mtf.Tensor]:
    """Every tensor that an operation reads, including those that an `mtf.while_loop` captures."""
    if not isinstance(operation, mtf.WhileLoopOperation):
        return operation.inputs
    return [*operation.inputs, *Subgraph(*mesh_fields.loop_parts(operation)).captured]


def passes_gradients(operation: mtf.Operation) -> bool:
    """Whether the operation has a gradient, or is an `mtf.while_loop`, which has none.

    The loop counts so that callers can find, and report, the gradients that it would drop.
    """
    return isinstance(operation, mtf.WhileLoopOperation) or bool(operation.has_gradient)


def needed_operations(
    operations: Sequence[mtf.Operation],
    outputs: Iterable[mtf.Tensor],
    given: Collection[mtf.Tensor] = (),
) -> list[mtf.Operation]:
    """The operations that compute `outputs` from the tensors `given`, in their original order."""
    known = set(given)
    wanted = set(outputs) - known
    needed = []
    for operation in reversed(operations):
        if not wanted.isdisjoint(operation.outputs):
            needed.append(operation)
            wanted.update(x for x in inputs_of(operation) if x not in known)
    return needed[::-1]


def is_product(operation: mtf.Operation) -> bool:
    """Whether an operation costs as much as a matmul, so that its result is worth saving."""
    if not isinstance(operation, mtf.EinsumOperation):
        return getattr(operation, "is_product", False) or "Conv" in type(operation).__name__
    # An einsum is only elementwise, or a sum, if one of its tensors has all the dimensions.
    shapes = [x.shape for x in operation.inputs + operation.outputs]
    all_dims = {dim for shape in shapes for dim in shape}
    return len(all_dims) > max(shape.ndims for shape in shapes)


@contextmanager
def capturing(graph: Any, parameters: Callable[[], Tensors]) -> Iterator[list[mtf.Operation]]:
    """Records the operations built in this context as a function's body, outside the graph.

    On exit they move from `graph.operations` to the yielded list. Variables stay in the graph, as
    does any computation marked `Hoisted` that does not depend on the function's parameters.

    `parameters()` returns those. It is called on exit, since the body may create more.
    """
    first_operation = len(graph.operations)
    inner: list[mtf.Operation] = []
    yield inner
    new_operations = graph.operations[first_operation:]
    all_parameters = set(parameters())
    outer = {op for op in new_operations if isinstance(op, mtf.Variable)}
    for operation in new_operations:
        if isinstance(operation, Hoisted):
            ancestors = needed_operations(new_operations, operation.outputs)
            if all_parameters.isdisjoint(x for op in ancestors for x in inputs_of(op)):
                outer.update(ancestors)
    graph.operations[first_operation:] = [op for op in new_operations if op in outer]
    inner += [op for op in new_operations if op not in outer]
    graph.nested += inner


@dataclass(frozen=True, eq=False)
class Subgraph:
    """A function from `parameters` to `outputs`, made of operations that are in no graph.

    Attributes:
        every_operation: All that it may need, in order. If one of them computes a tensor that is
            among the parameters, the parameter's value is used and the operation is left out.
    """

    parameters: Tensors
    outputs: Tensors
    every_operation: Sequence[mtf.Operation]

    @classmethod
    def trace(cls, fn: Callable[..., Tensors], *like: mtf.Tensor) -> "Subgraph":
        """Calls `fn` on parameters shaped as the tensors `like`, and records its operations."""
        parameters = [parameter(x) for x in like]
        with capturing(like[0].graph, lambda: parameters) as operations:
            outputs = list(fn(*parameters))
        return cls(parameters, outputs, operations)

    @functools.cached_property
    def operations(self) -> list[mtf.Operation]:
        """The operations needed to compute the outputs from the parameters, in order."""
        return needed_operations(self.every_operation, self.outputs, self.parameters)

    @functools.cached_property
    def used(self) -> list[mtf.Tensor]:
        """The distinct tensors that this traced function's operations read, or that it returns."""
        read = [x for op in self.operations for x in inputs_of(op)]
        return list(dict.fromkeys([*read, *self.outputs]))

    @functools.cached_property
    def captured(self) -> list[mtf.Tensor]:
        """The outer tensors that this traced function uses without taking them as parameters."""
        computed = {x for op in self.operations for x in op.outputs}
        internal = computed.union(self.parameters)
        return [x for x in self.used if x not in internal]

    @property
    def inputs(self) -> list[mtf.Tensor]:
        """Its parameters, and then the tensors that it captures."""
        return [*self.parameters, *self.captured]

    def lower(self, lowering: mtf.Lowering, values: Sequence[Any]) -> list[Any]:
        """Emits this traced function's TensorFlow operations for one call.

        `values` has the per-device slices of each of `self.inputs`. Returns those of each output.
        """
        # A copy, so that this call's tensors are not mistaken for those of another.
        inner = copy.copy(lowering)
        bound = dict(zip(self.inputs, values, strict=True))
        inner.tensors = collections.ChainMap(bound, lowering.tensors)
        for operation in self.operations:
            with tf.name_scope(operation.name):
                operation.lower(inner)
        return [inner.tensors[x] for x in self.outputs]

    def backward(self, output_places: Sequence[int], keep_products: bool) -> "Backward":
        """Builds this traced function's backward pass, as another that recomputes what it needs.

        The result also lists the forward tensors that it takes, and the inputs that get a gradient.

        Args:
            output_places: Which of the outputs have gradients.
            keep_products: Take the results of products from the forward pass. Everything else
                that the gradients need is computed again.
        """
        dys = [parameter(self.outputs[place]) for place in output_places]
        float_inputs = [x for x in self.inputs if x.dtype.is_floating]
        with capturing(dys[0].graph, lambda: dys) as gradient_operations:
            dy_of: dict[mtf.Tensor, mtf.Tensor] = {}
            for place, dy in zip(output_places, dys, strict=True):
                y = self.outputs[place]  # One tensor may stand at several places.
                dy_of[y] = dy_of[y] + dy if y in dy_of else dy
            dxs = mtf.gradients(list(dy_of), float_inputs, list(dy_of.values()), self.operations)
        dx_of = {x: dx for x, dx in zip(float_inputs, dxs, strict=True) if dx is not None}

        products = []
        if keep_products:
            costly = (
                op for op in self.operations if is_product(op) or getattr(op, "is_kept", False)
            )
            products = [x for op in costly for x in op.outputs]
        body = Subgraph(
            [*self.inputs, *products, *dys],
            list(dx_of.values()),
            [*self.every_operation, *gradient_operations],
        )
        used = set(body.used)
        reads = [x for x in self.inputs if x in used]
        kept = [x for x in products if x in used]
        body = replace(body, parameters=[*reads, *kept, *dys])
        return Backward(body, reads, kept, sources=list(dx_of))


@dataclass(frozen=True)
class Backward:
    """The backward pass of a subgraph.

    Attributes:
        body: Maps (*reads, *kept, *gradients of outputs) to the gradients of `sources`.
        reads: The inputs of the forward pass that it needs.
        kept: The results within the forward pass that it needs, and does not compute again.
        sources: The inputs of the forward pass that get a gradient.
    """

    body: Subgraph
    reads: Tensors
    kept: Tensors
    sources: Tensors


def places_with_gradients(grad_ys: Sequence[mtf.Tensor | None]) -> list[int]:
    """The indices of the outputs whose gradient in `grad_ys` is not None."""
    return [place for place, dy in enumerate(grad_ys) if dy is not None]


class SubgraphOperation(mtf.Operation):
    """The base of the operations that run a subgraph, their `body`."""

    body: Subgraph
    keep_products: bool

    def _add_outputs(
        self, inner_tensors: Tensors, leading_dims: Sequence[mtf.Dimension] = ()
    ) -> list[mtf.Tensor]:
        """Exposes tensors inside the body as extra outputs, to save them for the backward pass.

        Returns the new outputs. A loop passes its dimension as `leading_dims`, to stack them along
        it.
        """
        self.body = replace(self.body, outputs=[*self.body.outputs, *inner_tensors])
        first_index = len(self._outputs)
        self._outputs += [
            mtf.Tensor(self, mtf.Shape([*leading_dims, *x.shape]), x.dtype, index=index)
            for index, x in enumerate(inner_tensors, first_index)
        ]
        return self._outputs[first_index:]


class Call(SubgraphOperation):
    """Runs a subgraph once. Its gradient runs it again, so its inner results need not be held.

    Attributes:
        keep_products: Hold the results of products for the gradient all the same.
        after: No part of the call starts before this tensor is computed, and a compiler shares no
            part of it with another call.
    """

    def __init__(
        self,
        body: Subgraph,
        arguments: Tensors,
        keep_products: bool = False,
        after: mtf.Tensor | None = None,
    ) -> None:
        """A call of the traced function `body` on `arguments`, recomputed in the backward pass.

        `keep_products` saves the results of matmuls instead of recomputing them. If `after` is
        given, a barrier keeps the call from starting before that tensor is computed.
        """
        super().__init__([*arguments, *body.captured], body.outputs[0].mesh, name="call")
        self.body = body
        self.keep_products = keep_products
        self.after = after
        self._outputs: list[mtf.Tensor] = [
            mtf.Tensor(self, x.shape, x.dtype, index=index) for index, x in enumerate(body.outputs)
        ]

    def gradient(self, grad_ys: Sequence[mtf.Tensor | None]) -> list[mtf.Tensor | None]:
        """Calls the body's backward pass, which computes again whatever was not kept.

        That call waits for the output's gradient, so that a compiler cannot merge it with this one.
        """
        output_places = places_with_gradients(grad_ys)
        inner_inputs = self.body.inputs
        backward = self.body.backward(output_places, self.keep_products)
        if not backward.sources:
            return [None] * len(inner_inputs)
        outer_of = dict(zip(inner_inputs, self.inputs, strict=True))
        reads = [outer_of[x] for x in backward.reads]
        kept = self._add_outputs(backward.kept)
        dys = [grad_ys[place] for place in output_places]
        dxs = Call(backward.body, [*reads, *kept, *dys], after=dys[0]).outputs
        dx_of = dict(zip(backward.sources, dxs, strict=True))
        return [dx_of.get(x) for x in inner_inputs]

    def lower(self, lowering: mtf.Lowering) -> None:
        """Emits the body's per-device operations, behind a barrier on `after` if that is set."""
        values = [lowering.tensors[x] for x in self.inputs]
        if self.after is not None:
            values = lowering.mesh_impl(self).after(lowering.tensors[self.after], values)
        for output, value in zip(self.outputs, self.body.lower(lowering, values), strict=True):
            lowering.set_tensor_lowering(output, value)


class ProductCall(Call):
    """A call that is as costly as a matrix product, so that its result is worth keeping."""

    is_product = True
