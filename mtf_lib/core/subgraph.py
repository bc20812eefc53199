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


class _Parameter(mtf.Operation):
    def __init__(self, source: mtf.Tensor, shape: mtf.Shape, dtype: tf.DType) -> None:
        super().__init__([], source.mesh, name="parameter")
        self.graph.operations.pop()
        self._inputs = [source]  # `mtf.assign` finds its variable through inputs.
        self._outputs = [mtf.Tensor(self, shape, dtype)]


def parameter(
    like: mtf.Tensor, shape: mtf.Shape | None = None, dtype: tf.DType | None = None
) -> mtf.Tensor:
    """A tensor whose value a subgraph is given when it is called."""
    return _Parameter(like, like.shape if shape is None else shape, dtype or like.dtype).outputs[0]


class Hoisted(mtf.Operation):
    """Its input, computed outside any subgraph on whose parameters it does not depend."""

    def __init__(self, x: mtf.Tensor) -> None:
        super().__init__([x], name="hoisted")
        self._outputs = [mtf.Tensor(self, x.shape, x.dtype)]

    def gradient(self, grad_ys: Tensors) -> Tensors:
        return grad_ys

    def lower(self, lowering: mtf.Lowering) -> None:
        lowering.set_tensor_lowering(self.outputs[0], lowering.tensors[self.inputs[0]])


def inputs_of(operation: mtf.Operation) -> list[mtf.Tensor]:
    """With those that the body of one of upstream's loops takes from around it."""
    if not isinstance(operation, mtf.WhileLoopOperation):
        return operation.inputs
    return [*operation.inputs, *Subgraph(*mesh_fields.loop_parts(operation)).captured]


def needed(
    operations: Sequence[mtf.Operation],
    outputs: Iterable[mtf.Tensor],
    given: Collection[mtf.Tensor] = (),
) -> list[mtf.Operation]:
    """Those that `outputs` are computed by, if the tensors `given` need no computing."""
    known = set(given)
    wanted, found = set(outputs) - known, []
    for operation in reversed(operations):
        if not wanted.isdisjoint(operation.outputs):
            found.append(operation)
            wanted.update(x for x in inputs_of(operation) if x not in known)
    return found[::-1]


def is_product(operation: mtf.Operation) -> bool:
    """Whether it is dear enough for its result to be kept for the backward pass."""
    if not isinstance(operation, mtf.EinsumOperation):
        return getattr(operation, "is_product", False) or "Conv" in type(operation).__name__
    shapes = [x.shape for x in operation.inputs + operation.outputs]
    return len({dim for shape in shapes for dim in shape}) > max(shape.ndims for shape in shapes)


@contextmanager
def capturing(graph: Any, parameters: Callable[[], Tensors]) -> Iterator[list[mtf.Operation]]:
    """Moves the operations made inside into a list. Variables and what is `Hoisted` stay.

    `parameters` is asked at the end, since more may be made on the way.
    """
    first, inner = len(graph.operations), list[mtf.Operation]()
    yield inner
    made, own = graph.operations[first:], set(parameters())
    outer = {op for op in made if isinstance(op, mtf.Variable)}
    for marked in (op for op in made if isinstance(op, Hoisted)):
        sources = needed(made, marked.outputs)
        if own.isdisjoint(x for op in sources for x in inputs_of(op)):
            outer.update(sources)
    graph.operations[first:] = [op for op in made if op in outer]
    inner += [op for op in made if op not in outer]
    graph.nested += inner


@dataclass(frozen=True, eq=False)
class Subgraph:
    """A parameter may be the result of one of `every_operation`, which is then passed over."""

    parameters: Tensors
    outputs: Tensors
    every_operation: Sequence[mtf.Operation]

    @classmethod
    def trace(cls, fn: Callable[..., Tensors], *like: mtf.Tensor) -> "Subgraph":
        parameters = [parameter(x) for x in like]
        with capturing(like[0].graph, lambda: parameters) as operations:
            outputs = list(fn(*parameters))
        return cls(parameters, outputs, operations)

    @functools.cached_property
    def operations(self) -> list[mtf.Operation]:
        return needed(self.every_operation, self.outputs, self.parameters)

    @functools.cached_property
    def used(self) -> list[mtf.Tensor]:
        """Whatever its operations read, and its outputs."""
        read = [x for op in self.operations for x in inputs_of(op)]
        return list(dict.fromkeys([*read, *self.outputs]))

    @functools.cached_property
    def captured(self) -> list[mtf.Tensor]:
        """The tensors that it takes from around it."""
        own = {*self.parameters, *(x for op in self.operations for x in op.outputs)}
        return [x for x in self.used if x not in own]

    @property
    def inputs(self) -> list[mtf.Tensor]:
        return [*self.parameters, *self.captured]

    def giving_also(self, more: Tensors) -> "Subgraph":
        return replace(self, outputs=[*self.outputs, *more])

    def lower(self, lowering: mtf.Lowering, values: Sequence[Any]) -> list[Any]:
        """From the slices of its `inputs` to those of its outputs."""
        inner = copy.copy(lowering)
        bound = dict(zip(self.inputs, values, strict=True))
        inner.tensors = collections.ChainMap(bound, lowering.tensors)
        for operation in self.operations:
            with tf.name_scope(operation.name):
                operation.lower(inner)
        return [inner.tensors[x] for x in self.outputs]

    def backward(self, weighted: Sequence[int], keep_products: bool) -> "Backward":
        """The gradients of its inputs, from those of the outputs at the places `weighted`."""
        dys = [parameter(self.outputs[place]) for place in weighted]
        sources = [x for x in self.inputs if x.dtype.is_floating]
        with capturing(dys[0].graph, lambda: dys) as operations:
            totals: dict[mtf.Tensor, mtf.Tensor] = {}
            for place, dy in zip(weighted, dys, strict=True):
                y = self.outputs[place]
                totals[y] = totals[y] + dy if y in totals else dy
            found = mtf.gradients(list(totals), sources, list(totals.values()), self.operations)
        gradients = {x: dx for x, dx in zip(sources, found, strict=True) if dx is not None}
        dear = [x for op in self.operations if keep_products and is_product(op) for x in op.outputs]
        body = Subgraph(
            [*self.inputs, *dear, *dys],
            list(gradients.values()),
            [*self.every_operation, *operations],
        )
        used = set(body.used)
        reads, kept = ([x for x in some if x in used] for some in (self.inputs, dear))
        body = replace(body, parameters=[*reads, *kept, *dys])
        return Backward(body, reads, kept, list(gradients))


@dataclass(frozen=True)
class Backward:
    """`body` maps (*reads, *kept, *gradients of outputs) to the gradients of `sources`.

    Attributes:
        reads: Inputs of the forward pass.
        kept: LoopValues within it.
    """

    body: Subgraph
    reads: Tensors
    kept: Tensors
    sources: Tensors


class Nesting(mtf.Operation):
    """An operation that is a subgraph. Its dimensions meet only as those of its parts do."""

    body: Subgraph
    keep_products: bool

    def _weighted(self, grad_ys: Sequence[mtf.Tensor | None]) -> list[int]:
        return [place for place, dy in enumerate(grad_ys) if dy is not None]

    def _give_also(self, more: Tensors, leading: Sequence[mtf.Dimension] = ()) -> list[mtf.Tensor]:
        """Makes more results of the body into outputs, once it is known that they are wanted."""
        self.body, first = self.body.giving_also(more), len(self._outputs)
        self._outputs += [
            mtf.Tensor(self, mtf.Shape([*leading, *x.shape]), x.dtype, index=index)
            for index, x in enumerate(more, first)
        ]
        return self._outputs[first:]


class Call(Nesting):
    """With `after`, no part of it starts before that is known, or is shared with another call."""

    def __init__(
        self,
        body: Subgraph,
        arguments: Tensors,
        keep_products: bool = False,
        after: mtf.Tensor | None = None,
    ) -> None:
        super().__init__([*arguments, *body.captured], body.outputs[0].mesh, name="call")
        self.body, self.keep_products, self.after = body, keep_products, after
        self._outputs: list[mtf.Tensor] = [
            mtf.Tensor(self, x.shape, x.dtype, index=index) for index, x in enumerate(body.outputs)
        ]

    def gradient(self, grad_ys: Sequence[mtf.Tensor | None]) -> list[mtf.Tensor | None]:
        weighted, inner = self._weighted(grad_ys), self.body.inputs
        backward = self.body.backward(weighted, self.keep_products)
        if not backward.sources:
            return [None] * len(inner)
        outer = dict(zip(inner, self.inputs, strict=True))
        dys = [grad_ys[place] for place in weighted]
        arguments = [*map(outer.get, backward.reads), *self._give_also(backward.kept), *dys]
        found = Call(backward.body, arguments, after=dys[0]).outputs
        return list(map(dict(zip(backward.sources, found, strict=True)).get, inner))

    def lower(self, lowering: mtf.Lowering) -> None:
        values = [lowering.tensors[x] for x in self.inputs]
        if self.after is not None:
            values = lowering.mesh_impl(self).after(lowering.tensors[self.after], values)
        for output, value in zip(self.outputs, self.body.lower(lowering, values), strict=True):
            lowering.set_tensor_lowering(output, value)
