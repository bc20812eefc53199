"""Reversible residual layers (Gomez et al., 2017), whose gradients need no stored inputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.kernels import call_kernel
from mtf_lib.core.subgraph import Call, Subgraph, Tensors, places_with_gradients


def kept_apart(x: tf.Tensor) -> tf.Tensor:
    """Gives `x`. This is the plain form of a kernel across which a CPU fuses nothing."""
    return x


def _stored(x: mtf.Tensor) -> mtf.Tensor:
    """A running sum, which a compiler might otherwise add up anew from all its terms."""
    return ops.elementwise(
        lambda part: call_kernel(kept_apart, [part], tf.TensorSpec.from_tensor(part)), x
    )


class _Coupling(Call):
    """Computes `older + f(newer)`. Its gradient also gives `older` back, as the result less `f`.

    Args:
        body: From (older, newer) to that sum, and any further results of `f`.
        term: The tensor `f(newer)` inside the body.
        rebuilt: By each tensor of the forward pass, its copy that later couplings have rebuilt.
    """

    def __init__(
        self,
        body: Subgraph,
        term: mtf.Tensor,
        arguments: Tensors,
        rebuilt: dict[mtf.Tensor, mtf.Tensor],
    ) -> None:
        # Waiting keeps the compiler from gathering every layer's weights at the start.
        is_stored_split = term.graph.placement.stores_finer
        super().__init__(body, arguments, after=arguments[1] if is_stored_split else None)
        self._term = term
        self._rebuilt = rebuilt

    def gradient(self, grad_ys: Sequence[mtf.Tensor | None]) -> list[mtf.Tensor | None]:
        """Runs `f` and its backward pass on the rebuilt input, so the original can be freed."""
        places = places_with_gradients(grad_ys)
        backward = self.body.backward(places, keep_products=False)
        with_term = replace(backward.body, outputs=[*backward.body.outputs, self._term])
        latest = [self._rebuilt.get(x, x) for x in self.inputs[:2]]
        outer_of = dict(zip(self.body.inputs, [*latest, *self.inputs[2:]], strict=True))
        reads = [outer_of[x] for x in backward.reads]
        dys = [_stored(grad_ys[place]) for place in places]
        *dxs, term = Call(with_term, [*reads, *dys], after=dys[0]).outputs
        total = self.outputs[0]
        self._rebuilt[self.inputs[0]] = _stored(self._rebuilt.get(total, total) - term)
        dx_of = dict(zip(backward.sources, dxs, strict=True))
        return [dx_of.get(x) for x in self.body.inputs]


class ReversibleStreams:
    """Two tensors of one shape, each of which in turn has a function of the other added to it.

    Args:
        for_gradients: Rebuild the tensors in the backward pass. Without it, this is plain addition.
    """

    def __init__(self, first: mtf.Tensor, second: mtf.Tensor, for_gradients: bool) -> None:
        self.older = first
        self.newer = second
        self._for_gradients = for_gradients
        self._rebuilt: dict[mtf.Tensor, mtf.Tensor] = {}

    def add(self, function: Callable[[mtf.Tensor], Tensors]) -> Tensors:
        """Adds the first result of `function(newer)` to the older tensor. Returns the others."""
        term = None

        def couple(older: mtf.Tensor, newer: mtf.Tensor) -> Tensors:
            nonlocal term
            term, *others = function(newer)
            return [older + term, *others]

        arguments = [self.older, self.newer]
        if self._for_gradients:
            body = Subgraph.trace(couple, *arguments)
            total, *others = _Coupling(body, term, arguments, self._rebuilt).outputs
        else:
            total, *others = couple(*arguments)
        self.older, self.newer = self.newer, total
        return others


def reversible(
    first: mtf.Tensor,
    second: mtf.Tensor,
    functions: Sequence[Callable[[mtf.Tensor], mtf.Tensor]],
    training: bool,
) -> tuple[mtf.Tensor, mtf.Tensor]:
    """Runs `first, second = second, first + f(second)` for each function, in float32.

    In training, the backward pass subtracts each term again, and so stores none of their inputs.
    """
    graph = first.graph
    streams = ReversibleStreams(mtf.to_float(first), mtf.to_float(second), training)

    def add(function: Callable[[mtf.Tensor], mtf.Tensor]) -> None:
        assigned: dict[str, mtf.Tensor] = {}

        def term(x: mtf.Tensor) -> Tensors:
            first_operation = len(graph.operations)
            y = function(mtf.cast(x, first.dtype))
            # An assignment cannot reach out of a subgraph, but its value can.
            assigned.update(graph.take_assignments(first_operation))
            return [mtf.to_float(y), *assigned.values()]

        values = streams.add(term)
        for name, value in zip(assigned, values, strict=True):
            mtf.assign(graph.name_to_variable[name], value)

    for function in functions:
        add(function)
    return mtf.cast(streams.older, first.dtype), mtf.cast(streams.newer, first.dtype)
