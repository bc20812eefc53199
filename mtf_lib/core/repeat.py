"""A loop of a fixed number of turns that is compiled once, and has a gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.subgraph import Call, Nesting, Subgraph, Tensors, capturing, parameter


class Iteration:
    """What the body of a loop knows of the turn that it is in."""

    def __init__(self, mesh: mtf.Mesh, dim: mtf.Dimension) -> None:
        self.dim, self.index = dim, parameter(mtf.constant(mesh, 0, dtype=tf.int32))
        self.slices: dict[mtf.Tensor, mtf.Tensor] = {}

    def of(self, x: mtf.Tensor) -> mtf.Tensor:
        """This turn's entry of a tensor whose first dimension counts the turns."""
        if x not in self.slices:
            self.slices[x] = parameter(x, x.shape - self.dim)
        return self.slices[x]


@dataclass(frozen=True)
class LoopValues:
    """Of one turn, or of the whole loop.

    Attributes:
        carried: What the next turn starts from.
        summed: Added up over the turns. A sum over devices that they need is taken once, after.
        stacked: Kept from each turn, along a new first dimension.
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
) -> LoopValues:
    """Runs `body` once for each index of `dim`. The gradient computes each turn again."""
    turn, given = Iteration(mesh, dim), [parameter(x) for x in carried]

    def parameters() -> Tensors:
        return [turn.index, *given, *turn.slices.values()]

    with capturing(mesh.graph, parameters) as operations:
        found = body(turn, given)
        carried_on = [_like(x, y) for x, y in zip(carried, found.carried, strict=True)]
    subgraph = Subgraph(parameters(), [*carried_on, *found.summed, *found.stacked], operations)
    loop = Loop(
        subgraph, dim, carried, list(turn.slices), len(found.summed), keep_products, backwards
    )
    return loop.divided(loop.outputs)


def _like(x: mtf.Tensor, y: mtf.Tensor) -> mtf.Tensor:
    return y if y.shape == x.shape else mtf.transpose(y, x.shape)


def zeros_like(x: mtf.Tensor) -> mtf.Tensor:
    # A full-size constant would be written into the program.
    return mtf.broadcast(mtf.constant(x.mesh, 0, dtype=x.dtype), x.shape)


class Loop(Nesting):
    """Its inputs are (*carried, *sliced, *captured), and its outputs those of `LoopValues`."""

    is_product = True

    def __init__(
        self,
        body: Subgraph,
        dim: mtf.Dimension,
        carried: Tensors,
        sliced: Tensors,
        summed: int,
        keep_products: bool,
        backwards: bool,
    ) -> None:
        super().__init__([*carried, *sliced, *body.captured], body.parameters[0].mesh, name="loop")
        self.body, self.dim, self.keep_products = body, dim, keep_products
        self.carried, self.sliced, self.summed = len(carried), len(sliced), summed
        self._backwards = backwards
        unstacked = self.carried + summed
        self._outputs: list[mtf.Tensor] = [
            mtf.Tensor(self, mtf.Shape([dim] * (n >= unstacked) + x.shape.dims), x.dtype, index=n)
            for n, x in enumerate(body.outputs)
        ]

    def divided(self, outputs: Sequence[Any]) -> LoopValues:
        end = self.carried + self.summed
        return LoopValues(outputs[: self.carried], outputs[self.carried : end], outputs[end:])

    def gradient(self, grad_ys: Sequence[mtf.Tensor | None]) -> list[mtf.Tensor | None]:
        index, *inner = self.body.inputs
        outer = dict(zip(inner, self.inputs, strict=True))
        carried, sliced = inner[: self.carried], inner[self.carried :][: self.sliced]
        floats = [place for place, x in enumerate(carried) if x.dtype.is_floating]
        others = [place for place in self._weighted(grad_ys) if place >= self.carried]
        backward = self.body.backward(floats + others, self.keep_products)
        changing = [x for x in backward.reads if x in carried] + list(backward.kept)
        stacks = dict(zip(changing, self._give_also(changing, [self.dim]), strict=True))
        stacks |= {x: outer[x] for x in sliced}
        each_turn = [x for x in backward.sources if x in sliced]
        shared = [x for x in backward.sources if x not in carried + sliced]

        def body(turn: Iteration, dys: Tensors) -> LoopValues:
            known = outer | {index: turn.index}
            arguments = [
                turn.of(stacks[x]) if x in stacks else known[x]
                for x in (*backward.reads, *backward.kept)
            ]
            more = [
                grad_ys[place] if place < self.carried + self.summed else turn.of(grad_ys[place])
                for place in others
            ]
            found = Call(backward.body, [*arguments, *dys, *more]).outputs
            dx = dict(zip(backward.sources, found, strict=True))
            return LoopValues(
                [dx.get(carried[place]) or zeros_like(carried[place]) for place in floats],
                [dx[x] for x in shared],
                [dx[x] for x in each_turn],
            )

        last = [grad_ys[place] or zeros_like(carried[place]) for place in floats]
        found = repeat(self.mesh, self.dim, body, last, backwards=not self._backwards)
        sources = [*(carried[place] for place in floats), *shared, *each_turn]
        gradients = dict(zip(sources, [*found.carried, *found.summed, *found.stacked], strict=True))
        return list(map(gradients.get, inner))

    def lower(self, lowering: mtf.Lowering) -> None:
        mesh_impl, count = lowering.mesh_impl(self), self.dim.size
        # A pending sum that was first taken inside the loop could not be used after it.
        values = [lowering.tensors[x].to_laid_out_tensor() for x in self.inputs]
        sliced = values[self.carried :][: self.sliced]
        captured = values[self.carried + self.sliced :]
        pending: dict[int, Sequence[int]] = {}

        def one_turn(number: tf.Tensor, state: list[list[tf.Tensor]]) -> tuple[tf.Tensor, Any]:
            at = count - 1 - number if self._backwards else number
            old = self.divided([mesh_impl.LaidOutTensor(parts) for parts in state])
            index = mesh_impl.slicewise(lambda: tf.identity(at))
            entries = [mesh_impl.slicewise(lambda x: ops.entry(x, at), x) for x in sliced]
            results = self.body.lower(lowering, [index, *old.carried, *entries, *captured])
            for place, x in enumerate(results):
                if place >= self.carried and mesh_impl.is_pending(x):
                    pending[place], results[place] = x.mesh_axes, x.laid_out_input
            new = self.divided([x.to_laid_out_tensor() for x in results])
            sums = [
                mesh_impl.slicewise(tf.add, *pair)
                for pair in zip(old.summed, new.summed, strict=True)
            ]
            stacks = [
                mesh_impl.slicewise(lambda stack, x: ops.with_entry(stack, x, at), *pair)
                for pair in zip(old.stacked, new.stacked, strict=True)
            ]
            return number + 1, [x.tensor_list for x in (*new.carried, *sums, *stacks)]

        def zeros(x: mtf.Tensor) -> Any:
            shape = mesh_impl.slice_shape(x.shape)
            return mesh_impl.slicewise(lambda: tf.broadcast_to(tf.zeros([], x.dtype), shape))

        first = [*values[: self.carried], *map(zeros, self.outputs[self.carried :])]
        _, last = tf.while_loop(
            lambda number, _: number < count,
            one_turn,
            (tf.constant(0), [x.tensor_list for x in first]),
            parallel_iterations=1,
        )
        for place, (output, parts) in enumerate(zip(self.outputs, last, strict=True)):
            value = mesh_impl.LaidOutTensor(parts)
            if place in pending:
                value = mtf.LazyAllreduceSum(mesh_impl, value, pending[place])
            lowering.set_tensor_lowering(output, value)
