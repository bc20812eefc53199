"""Passing microbatches through stages, each of which holds some of a stack's layers.

In every turn, each stage applies its layers to one microbatch and hands the result on. With one
round that is GPipe's schedule. With more it is the circular one: a stage has a run of layers for
each round, and the last stage feeds the first again.
"""

from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops, stages
from mtf_lib.core.dimensions import in_order
from mtf_lib.core.repeat import Iteration, LoopValues, repeat, zeros_like
from mtf_lib.core.stages import LayerFunction
from mtf_lib.core.subgraph import ProductCall, Tensors


@dataclass(frozen=True)
class Timetable:
    """When each stage works on each microbatch."""

    stages: int
    rounds: int
    microbatches: int

    @property
    def period(self) -> int:
        """The turns between the starts of two rounds. A microbatch must pass all the stages."""
        return max(self.microbatches, self.stages)

    @property
    def turns(self) -> int:
        return (self.rounds - 1) * self.period + self.microbatches + self.stages - 1

    @property
    def idle_share(self) -> float:
        """The share of its turns in which a stage has no microbatch."""
        return 1 - self.rounds * self.microbatches / self.turns


@dataclass(frozen=True)
class Pipeline:
    """The record that a graph keeps of a pipeline in it, for logs and plans.

    Attributes:
        name: The scope of its stack.
        layers: How many layers the stages share.
        other_layers: How many lie before or after those. Every stage computes them.
        obstacle: Why more microbatches would change the results, if that is what limits them.
    """

    name: str
    timetable: Timetable
    layers: int
    other_layers: int
    obstacle: str = ""

    def __str__(self) -> str:
        timetable = self.timetable
        rounds = f" in {timetable.rounds} rounds" if timetable.rounds > 1 else ""
        return (
            f"'{self.name}': {self.layers} layers on {timetable.stages} stages{rounds}, "
            f"{timetable.microbatches} microbatch(es), {timetable.idle_share:.0%} idle"
        )


def cut_into_microbatches(x: mtf.Tensor, count: int) -> mtf.Tensor:
    """From [batch, ...] to [microbatches, batch, ...]. No row leaves its device."""
    batch = x.shape[0]
    microbatches = mtf.Dimension("_stage_microbatches", count)
    rows = mtf.Dimension(batch.name, batch.size // count)
    return stages.relabel(x, [microbatches, rows, *x.shape.dims[1:]])


def _join_microbatches(x: mtf.Tensor) -> mtf.Tensor:
    """The inverse of `cut_into_microbatches`."""
    microbatches, rows, *rest = x.shape.dims
    return stages.relabel(x, [mtf.Dimension(rows.name, rows.size * microbatches.size), *rest])


def _clamped(x: mtf.Tensor, count: int) -> mtf.Tensor:
    """The integer from 0 to `count - 1` that is nearest to `x`."""
    return mtf.minimum(mtf.maximum(x, 0), count - 1)


class _Turns:
    """The loop of `through_stages`, which describes the arguments."""

    def __init__(
        self,
        timetable: Timetable,
        function: LayerFunction,
        x: mtf.Tensor,
        alongside: Tensors,
        keep_products: bool,
    ) -> None:
        """Gives each stage its layers, and its copy of all else that they read."""
        self._timetable = timetable
        self._body = function.closed_body
        self._keep_products = keep_products
        self._stage = stages.stage_number(x.mesh)
        self._turns = mtf.Dimension("_turns", timetable.turns)
        self._rounds = mtf.Dimension("_rounds", timetable.rounds)
        runs = timetable.stages * timetable.rounds
        self._run = mtf.Dimension("_own_layers", function.layers.size // runs)
        leading = [self._rounds, self._run] if timetable.rounds > 1 else [self._run]
        self._weights = [stages.own_layers(stack, *leading) for stack in function.stacks]
        self._shared = [stages.on_every_stage(y) for y in function.body.captured]
        self._alongside = [stages.on_every_stage(y) for y in alongside]
        self._x = stages.on_every_stage(x)
        by_turn = _clamped(ops.indices(x.mesh, self._turns), timetable.microbatches)
        self._entering = ops.take(self._x, by_turn)

    def _apply_run(
        self, x: mtf.Tensor, round_number: mtf.Tensor, microbatch: mtf.Tensor
    ) -> LoopValues:
        """Applies this stage's layers of one round. Carries the output, and stacks the rest."""
        weights = self._weights
        if self._rounds.size > 1:
            weights = [stages.entry_of(stack, round_number) for stack in weights]
        alongside = [stages.entry_of(y, microbatch) for y in self._alongside]
        first_layer = (self._stage * self._rounds.size + round_number) * self._run.size

        def one_layer(layer: Iteration, carried: Tensors) -> LoopValues:
            arguments = [layer.index + first_layer, microbatch, *carried, *alongside]
            arguments += [*map(layer.of, weights), *self._shared]
            y, *terms = ProductCall(self._body, arguments, self._keep_products).outputs
            return LoopValues(carried=[y], stacked=terms)

        return repeat(x.mesh, self._run, one_layer, [x], keep_products=True)

    def _one_turn(self, turn: Iteration, carried: Tensors) -> LoopValues:
        """Carries what the stage before has sent, and any queue of those that wait for a round."""
        arrived, *queues = carried
        timetable = self._timetable
        elapsed = turn.index - self._stage
        round_number = ops.elementwise(lambda n: n // timetable.period, elapsed)
        microbatch = elapsed - round_number * timetable.period
        is_own_round = mtf.equal(ops.indices(arrived.mesh, self._rounds), round_number)
        counts_in_round = mtf.logical_and(
            is_own_round, mtf.less(microbatch, timetable.microbatches)
        )
        is_busy = mtf.reduce_any(counts_in_round)

        returning = arrived
        if queues:
            (queue,) = queues
            slots = queue.shape[0]
            slot = ops.elementwise(lambda n: n % slots.size, turn.index)
            returning = stages.entry_of(queue, slot)
            queues = [
                ops.select(mtf.not_equal(ops.indices(slot.mesh, slots), slot), queue, arrived)
            ]
        at_first = ops.select(mtf.equal(round_number, 0), turn.of(self._entering), returning)
        x = ops.select(mtf.equal(self._stage, 0), at_first, arrived)

        applied = self._apply_run(
            x,
            _clamped(round_number, timetable.rounds),
            _clamped(microbatch, timetable.microbatches),
        )
        # An idle stage hands real rows on unchanged. Filler might turn into NaN in a gradient.
        y = in_order(ops.select(is_busy, applied.carried[0], x), x.shape)
        terms = [
            in_order(ops.select(counts_in_round, term, 0), mtf.Shape([self._rounds, *term.shape]))
            for term in applied.stacked
        ]
        return LoopValues([stages.from_previous_stage(y), *queues], summed=terms, stacked=[y])

    def run(self) -> tuple[mtf.Tensor, Tensors]:
        """This stage's outputs of the last turns, and its sums as [rounds, run's layers, ...]."""
        timetable = self._timetable
        mesh = self._x.mesh
        first = mtf.stop_gradient(stages.entry_of(self._x, mtf.zeros_like(self._stage)))
        carried = [first]
        waiting = timetable.period - timetable.stages
        if timetable.rounds > 1 and waiting:
            slots = mtf.Dimension("_waiting", waiting)
            carried.append(mtf.broadcast(zeros_like(first), [slots, *first.shape]))
        results = repeat(
            mesh,
            self._turns,
            self._one_turn,
            carried,
            keep_products=True,
            float32_gradients=True,
            useful_iterations=timetable.stages * timetable.rounds * timetable.microbatches,
        )
        count = timetable.microbatches
        last_turns = mtf.slice(results.stacked[0], timetable.turns - count, count, self._turns.name)
        return last_turns, results.summed


def through_stages(
    timetable: Timetable,
    function: LayerFunction,
    x: mtf.Tensor,
    alongside: Tensors,
    keep_products: bool,
) -> tuple[mtf.Tensor, Tensors]:
    """Applies all the layers of `function` to each microbatch of `x`.

    `x` and each of `alongside` are [microbatches, batch, ...]. A layer takes the microbatch's
    number, its `x` and its part of `alongside`. It gives the next `x`, and then any terms to add
    up over the microbatches. Without `keep_products`, the gradient computes each layer again.

    Returns the last layer's output, [batch, ...], and the sums, [layers, ...].
    """
    outputs, sums = _Turns(timetable, function, x, alongside, keep_products).run()
    y = _join_microbatches(stages.from_last_stage(outputs))
    return y, [stages.all_layers(total, function.layers, leading=2) for total in sums]
