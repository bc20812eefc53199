"""Computing a batch in parts, one after the other."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.repeat import Iteration, LoopValues, repeat
from mtf_lib.core.subgraph import Call, Hoisted, Subgraph, Tensors, needed_operations, parameter
from mtf_lib.system.errors import UserError

Key = TypeVar("Key", bound=Hashable)
Batch = Mapping[str, mtf.Tensor]


@dataclass(frozen=True)
class Microbatch:
    """Which part of the batch is being computed: an int32 scalar `index`, out of `count`.

    Attributes:
        shards: The batch is this many equal runs of rows, and a microbatch has a part of each.
        outer: The microbatch that the batch is itself, if it is one.
    """

    index: mtf.Tensor
    count: int
    shards: int = 1
    outer: "Microbatch | None" = None

    def in_whole_batch(self, place: mtf.Tensor, size: int) -> tuple[mtf.Tensor, int]:
        """Converts a `place` among this microbatch's `size` rows to one in the whole batch.

        Anything that is ordered as the rows are will do, such as their tokens. Returns the place,
        and how many there are in the whole batch.
        """
        part = size // self.shards

        def spread_out(place: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
            return (place // part * self.count + index) * part + place % part

        converted = ops.elementwise(spread_out, place, self.index), size * self.count
        return self.outer.in_whole_batch(*converted) if self.outer else converted


class _Divisor(Hoisted):
    """Marks a count that `summed_over_microbatches` replaces by its average over them."""


def divisor(count: mtf.Tensor) -> mtf.Tensor:
    """The denominator for a mean over `count` terms, such as tokens, that allows for microbatches.

    In a microbatch it is the average count over all of them, so that averaging their quotients
    gives the whole batch's mean. A count that depends on a variable stays each microbatch's own.
    The float32 result is never 0.
    """
    count = mtf.cast(count, tf.float32)
    if count.graph.microbatch is None:
        return mtf.maximum(count, 1.0)
    return mtf.maximum(_Divisor(count).outputs[0], 1 / count.graph.microbatch.count)


def _cut_rows(x: mtf.Tensor, microbatches: mtf.Dimension) -> mtf.Tensor:
    """Reshapes [rows, ...] to [microbatches, rows of one microbatch, ...]."""
    rows, *rest = x.shape.dims
    count = microbatches.size
    ways = x.graph.placement.ways(rows.name)
    if rows.size % (count * ways):
        over_devices = f", each split over {ways} devices" if ways > 1 else ""
        raise UserError(
            f"A batch of {rows.size} rows cannot be cut into Update.microbatches = {count} "
            f"equal parts{over_devices}."
        )
    return mtf.reshape(x, [microbatches, mtf.Dimension(rows.name, rows.size // count), *rest])


def _depends_on_variables(x: mtf.Tensor, body: Subgraph) -> bool:
    """Whether `body` reads a variable to compute `x`."""
    ancestors = needed_operations(body.operations, [x])
    return any(isinstance(y.operation, mtf.Variable) for op in ancestors for y in op.inputs)


def summed_over_microbatches(
    count: int, batch: Batch, fn: Callable[[Batch], Mapping[Key, mtf.Tensor]]
) -> dict[Key, mtf.Tensor]:
    """Runs `fn` on `count` microbatches in a loop, as for gradient accumulation; sums by key.

    Each microbatch is consecutive rows of `batch`. If `fn` normalizes with `divisor`, a first,
    cheap loop computes only those denominators, and the main loop is given their averages.
    """
    if count == 1:
        return dict(fn(batch))
    dim = mtf.Dimension("_microbatches", count)
    features = [_cut_rows(x, dim) for x in batch.values()]
    mesh = features[0].mesh
    keys: list[Key] = []

    def one_microbatch(index: mtf.Tensor, *parts: mtf.Tensor) -> Tensors:
        """Traces `fn` on microbatch `index`, with the features `parts`; notes the result's keys."""
        mesh.graph.microbatch = Microbatch(index, count)
        results = fn(dict(zip(batch, parts, strict=True)))
        mesh.graph.microbatch = None
        keys.extend(results)
        return list(results.values())

    def sum_outputs(subgraph: Subgraph, *more_arguments: mtf.Tensor) -> Tensors:
        """Calls a subgraph on each microbatch, and adds up its outputs."""

        def call(iteration: Iteration, _: Tensors) -> LoopValues:
            arguments = [iteration.index, *map(iteration.of, features), *more_arguments]
            return LoopValues(summed=Call(subgraph, arguments).outputs)

        return repeat(mesh, dim, call).summed

    like_parts = [parameter(x, x.shape - dim) for x in features]
    body = Subgraph.trace(one_microbatch, mtf.constant(mesh, 0, dtype=tf.int32), *like_parts)
    divisors = [op.outputs[0] for op in body.operations if isinstance(op, _Divisor)]
    divisors = [x for x in divisors if not _depends_on_variables(x, body)]
    averages = []
    if divisors:
        averages = [total / count for total in sum_outputs(replace(body, outputs=divisors))]
    body_given_averages = replace(body, parameters=[*body.parameters, *divisors])
    return dict(zip(keys, sum_outputs(body_given_averages, *averages), strict=True))
