"""A loop of a fixed number of iterations that is compiled once, and has a gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.dimensions import in_order
from mtf_lib.core.subgraph import (
    Call,
    Subgraph,
    SubgraphOperation,
    Tensors,
    capturing,
    parameter,
    places_with_gradients,
)


class Iteration:
    """What the body of a loop knows of the iteration that it is in.

    Attributes:
        dim: The dimension that counts the iterations.
        index: An int32 scalar: this iteration's place along `dim`.
        slices: For each tensor that was given to `of`, the parameter that stands for its entry.
    """

    def __init__(self, mesh: mtf.Mesh, dim: mtf.Dimension) -> None:
        """Makes the placeholder for the index, within the body of a loop along `dim`."""
        self.dim = dim
        self.index = parameter(mtf.constant(mesh, 0, dtype=tf.int32))
        self.slices: dict[mtf.Tensor, mtf.Tensor] = {}

    def of(self, x: mtf.Tensor) -> mtf.Tensor:
        """The loop body's placeholder for `x[i]` in iteration i; `x` is [loop dimension, ...]."""
        if x not in self.slices:
            self.slices[x] = parameter(x, x.shape - self.dim)
        return self.slices[x]


@dataclass(frozen=True)
class LoopValues:
    """The results of one iteration, or of the whole loop.

    Attributes:
        carried: What the next iteration starts from.
        summed: Added up over the iterations. A sum over devices that they need is taken once,
            after the loop.
        stacked: Kept from each iteration, along a new first dimension.
    """

    carried: Tensors = ()
    summed: Tensors = ()
    stacked: Tensors = ()


def repeat(
    mesh: mtf.Mesh,
    dim: mtf.Dimension,
    body: Callable[[Iteration, Tensors], LoopValues],
    carried: Tensors = (),
    keep_products: bool = False,
    backwards: bool = False,
    float32_gradients: bool = False,
    limit: mtf.Tensor | None = None,
    useful_iterations: int | None = None,
) -> LoopValues:
    """A differentiable for-loop: traces `body(iteration, carried)` once, and runs it along `dim`.

    `body` returns `LoopValues`: state to carry on, values to sum, and values to stack along `dim`,
    which must not be split. The result has the last state, the sums and the stacks. The backward
    pass saves each iteration's carried state, and recomputes the rest.

    Args:
        carried: What the first iteration starts from.
        keep_products: The gradient also keeps the results of products.
        backwards: Go from the last index to the first.
        float32_gradients: Add up the gradients of 16-bit tensors that `body` takes from around it
            in float32. Over hundreds of iterations, a narrower sum would stop growing.
        limit: An int32 scalar, the same on all devices: only that many of the first indices are
            run. The others' entries in the stacks are zeros. A planner takes it to be 0.
        useful_iterations: For the count of a model's FLOPs, how many runs of the body do work
            that it needs, on all the stages of a pipeline together.
    """
    iteration = Iteration(mesh, dim)
    carried_in = [parameter(x) for x in carried]

    def parameters() -> Tensors:
        return [iteration.index, *carried_in, *iteration.slices.values()]

    with capturing(mesh.graph, parameters) as operations:
        values = body(iteration, carried_in)
        carried_out = [
            in_order(new, old.shape) for old, new in zip(carried, values.carried, strict=True)
        ]
    loop = Loop(
        Subgraph(parameters(), [*carried_out, *values.summed, *values.stacked], operations),
        dim,
        carried,
        sliced=list(iteration.slices),
        summed_count=len(values.summed),
        keep_products=keep_products,
        backwards=backwards,
        float32_gradients=float32_gradients,
        limit=limit,
        useful_iterations=dim.size if useful_iterations is None else useful_iterations,
    )
    return loop.by_kind(loop.outputs)


def zeros_like(x: mtf.Tensor) -> mtf.Tensor:
    """Zeros as a broadcast scalar, since a full-size constant would be written into the program."""
    return mtf.broadcast(mtf.constant(x.mesh, 0, dtype=x.dtype), x.shape)


def _cast_if_needed(x: mtf.Tensor, dtype: tf.DType) -> mtf.Tensor:
    """Casts `x` unless it has `dtype` already, without forcing an all-reduce that it awaits."""
    return x if x.dtype == dtype else ops.cast_before_summing(x, dtype)


class Loop(SubgraphOperation):
    """The operation behind `repeat`, which describes its options.

    Its inputs are (*carried, *sliced, *captured) and any limit, and its outputs (*carried,
    *summed, *stacked). Its body takes the iteration's index, and then the same inputs with one
    entry of each sliced.
    """

    is_product = True

    def __init__(
        self,
        body: Subgraph,
        dim: mtf.Dimension,
        carried: Tensors,
        *,
        sliced: Tensors,
        summed_count: int,
        keep_products: bool,
        backwards: bool,
        float32_gradients: bool,
        limit: mtf.Tensor | None,
        useful_iterations: int,
    ) -> None:
        """A loop that runs `body` for each index of `dim`, from the last if `backwards`.

        `carried` are the first values of what each iteration hands on, and each reads one entry of
        `sliced`. Of the body's further outputs, the first `summed_count` are added up, and the rest
        are stacked along `dim`.
        """
        inputs = [*carried, *sliced, *body.captured]
        super().__init__(
            [*inputs, limit] if limit else inputs, body.parameters[0].mesh, name="loop"
        )
        self.limit = limit
        self.useful_iterations = useful_iterations
        self.body = body
        self.dim = dim
        self.keep_products = keep_products
        self.carried_count = len(carried)
        self.first_captured = len(carried) + len(sliced)
        self.captured_places = slice(self.first_captured, len(inputs))
        self._first_stacked = len(carried) + summed_count
        self._backwards = backwards
        self._float32_gradients = float32_gradients
        self._outputs: list[mtf.Tensor] = []
        for place, x in enumerate(body.outputs):
            shape = x.shape if place < self._first_stacked else mtf.Shape([dim, *x.shape])
            self._outputs.append(mtf.Tensor(self, shape, x.dtype, index=place))

    def by_kind(self, outputs: Sequence[Any]) -> LoopValues:
        """Splits a list with an item for each loop output into carried state, sums and stacks."""
        return LoopValues(
            carried=outputs[: self.carried_count],
            summed=outputs[self.carried_count : self._first_stacked],
            stacked=outputs[self._first_stacked :],
        )

    def gradient(self, grad_ys: Sequence[mtf.Tensor | None]) -> list[mtf.Tensor | None]:
        """Backpropagates through the loop, by a second loop in the opposite direction.

        Returns a gradient or None for each input. Gradients of the loop's state are carried, those
        of inputs read one entry per iteration are stacked, and those of tensors that the body
        captures from outside are summed.
        """
        index, *inner_inputs = self.body.inputs
        outer_of = dict(zip(inner_inputs, self.inputs, strict=False))
        carried = inner_inputs[: self.carried_count]
        sliced = inner_inputs[self.carried_count : self.first_captured]

        # Every carried float needs a gradient, even if its last value is unused.
        carried_places = [place for place, x in enumerate(carried) if x.dtype.is_floating]
        carried_floats = [carried[place] for place in carried_places]
        other_places = [place for place in places_with_gradients(grad_ys) if place >= len(carried)]
        backward = self.body.backward(carried_places + other_places, self.keep_products)
        if not backward.sources:
            return [None] * len(self.inputs)
        sliced_sources = [x for x in backward.sources if x in sliced]
        captured_sources = [x for x in backward.sources if x not in carried + sliced]

        # What the backward pass reads and that differs between iterations, for all of them.
        to_record = [x for x in backward.reads if x in carried] + list(backward.kept)
        stack_of = dict(zip(to_record, self._add_outputs(to_record, [self.dim]), strict=True))
        stack_of |= {x: outer_of[x] for x in sliced}

        def backward_body(iteration: Iteration, carried_dys: Tensors) -> LoopValues:
            """One iteration's backward pass, given `carried_dys`, its new state's gradients."""

            def forward_value(x: mtf.Tensor) -> mtf.Tensor:
                """The value that the body's `x` had in this iteration of the forward loop."""
                if x is index:
                    return iteration.index
                return iteration.of(stack_of[x]) if x in stack_of else outer_of[x]

            def output_gradient(place: int) -> mtf.Tensor:
                """This iteration's gradient for the summed or stacked output number `place`."""
                is_stacked = place >= self._first_stacked
                return iteration.of(grad_ys[place]) if is_stacked else grad_ys[place]

            arguments = [forward_value(x) for x in (*backward.reads, *backward.kept)]
            other_dys = [output_gradient(place) for place in other_places]
            dxs = Call(backward.body, [*arguments, *carried_dys, *other_dys]).outputs
            dx_of = dict(zip(backward.sources, dxs, strict=True))
            return LoopValues(
                carried=[dx_of.get(x) or zeros_like(x) for x in carried_floats],
                summed=[self._as_term_of_sum(dx_of[x]) for x in captured_sources],
                stacked=[dx_of[x] for x in sliced_sources],
            )

        last_dys = [grad_ys[place] or zeros_like(carried[place]) for place in carried_places]
        totals = repeat(
            self.mesh,
            self.dim,
            backward_body,
            last_dys,
            backwards=not self._backwards,
            limit=self.limit,
            useful_iterations=self.useful_iterations,
        )
        gradient_of = dict(zip(carried_floats, totals.carried, strict=True))
        gradient_of.update(zip(sliced_sources, totals.stacked, strict=True))
        for x, total in zip(captured_sources, totals.summed, strict=True):
            gradient_of[x] = _cast_if_needed(total, x.dtype) if self._float32_gradients else total
        gradients = [gradient_of.get(x) for x in inner_inputs]
        return [*gradients, None] if self.limit else gradients

    def _as_term_of_sum(self, dx: mtf.Tensor) -> mtf.Tensor:
        """Widens one iteration's gradient to float32 for summing, if `float32_gradients` is set."""
        is_narrow = dx.dtype.size < tf.float32.size
        return _cast_if_needed(dx, tf.float32) if self._float32_gradients and is_narrow else dx

    def lower(self, lowering: mtf.Lowering) -> None:
        """Emits a `tf.while_loop` over the per-device slices of the carried state, sums and stacks.

        An all-reduce that a summed or stacked output needs is deferred until after the loop.
        """
        mesh_impl = lowering.mesh_impl(self)
        # A pending sum that was first taken inside the loop could not be used after it.
        inputs = [lowering.tensors[x].to_laid_out_tensor() for x in self.inputs]
        sliced = inputs[self.carried_count : self.first_captured]
        captured = inputs[self.captured_places]
        count = inputs[-1].tensor_list[0] if self.limit else self.dim.size
        # For each output whose sum over devices is put off until after the loop, the mesh axes.
        pending_axes: dict[int, Sequence[int]] = {}

        def iterate(done: tf.Tensor, variables: list[list[tf.Tensor]]) -> tuple[tf.Tensor, Any]:
            """The `tf.while_loop` body: runs one iteration, and updates the state, sums and stacks.

            `done` counts the finished iterations. `variables` has each loop output's per-device
            slices.
            """
            at = count - 1 - done if self._backwards else done
            old = self.by_kind([mesh_impl.LaidOutTensor(parts) for parts in variables])
            index = mesh_impl.slicewise(lambda: tf.identity(at))
            entries = [mesh_impl.slicewise(lambda x: ops.entry(x, at), x) for x in sliced]
            results = self.body.lower(lowering, [index, *old.carried, *entries, *captured])
            for place, x in enumerate(results):
                if place >= self.carried_count and mesh_impl.is_pending(x):
                    pending_axes[place] = x.mesh_axes
                    results[place] = x.laid_out_input
            new = self.by_kind([x.to_laid_out_tensor() for x in results])
            sums = [
                mesh_impl.slicewise(tf.add, total, term)
                for total, term in zip(old.summed, new.summed, strict=True)
            ]
            stacks = [
                mesh_impl.slicewise(lambda stack, x: ops.with_entry(stack, x, at), stack, entry)
                for stack, entry in zip(old.stacked, new.stacked, strict=True)
            ]
            return done + 1, [x.tensor_list for x in (*new.carried, *sums, *stacks)]

        def zeros(x: mtf.Tensor) -> Any:
            shape = mesh_impl.slice_shape(x.shape)
            return mesh_impl.slicewise(lambda: tf.broadcast_to(tf.zeros([], x.dtype), shape))

        first_values = inputs[: self.carried_count]
        first_values += [zeros(x) for x in self.outputs[self.carried_count :]]
        _, last_values = tf.while_loop(
            lambda done, _: done < count,
            iterate,
            (tf.constant(0), [x.tensor_list for x in first_values]),
            parallel_iterations=1,
        )
        for place, (output, parts) in enumerate(zip(self.outputs, last_values, strict=True)):
            value = mesh_impl.LaidOutTensor(parts)
            if place in pending_axes:
                value = mtf.LazyAllreduceSum(mesh_impl, value, pending_axes[place])
            lowering.set_tensor_lowering(output, value)
