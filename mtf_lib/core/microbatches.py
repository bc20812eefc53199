"""Computing a batch in parts, one after the other."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.repeat import LoopValues, repeat
from mtf_lib.core.subgraph import Call, Hoisted, Subgraph, Tensors, needed_operations, parameter
from mtf_lib.system.errors import UserError

Key = TypeVar("Key", bound=Hashable)
Batch = Mapping[str, mtf.Tensor]


@dataclass(frozen=True)
class Microbatch:
    index: mtf.Tensor
    count: int


class _Divisor(Hoisted):
    pass


def divisor(count: mtf.Tensor) -> mtf.Tensor:
    """What to divide a sum of `count` terms by, so that the microbatches average to its mean.

    That is their average count. One that depends on a variable stays each microbatch's own.
    """
    count = mtf.cast(count, tf.float32)
    if count.graph.microbatch is None:
        return mtf.maximum(count, 1.0)
    return mtf.maximum(_Divisor(count).outputs[0], 1 / count.graph.microbatch.count)


def _in_parts(x: mtf.Tensor, parts: mtf.Dimension) -> mtf.Tensor:
    rows, *rest = x.shape.dims
    ways = x.graph.placement.ways(rows.name)
    if rows.size % (parts.size * ways):
        raise UserError(
            f"A batch of {rows.size} rows cannot be cut into Update.microbatches = {parts.size} "
            f"equal parts{f', each split over {ways} devices' if ways > 1 else ''}."
        )
    return mtf.reshape(x, [parts, mtf.Dimension(rows.name, rows.size // parts.size), *rest])


def summed_over_microbatches(
    count: int, batch: Batch, fn: Callable[[Batch], Mapping[Key, mtf.Tensor]]
) -> dict[Key, mtf.Tensor]:
    """Adds up what `fn` gives for each of `count` runs of consecutive rows."""
    if count == 1:
        return dict(fn(batch))
    dim = mtf.Dimension("_microbatches", count)
    parts = [_in_parts(x, dim) for x in batch.values()]
    mesh, graph, keys = parts[0].mesh, parts[0].graph, list[Key]()

    def one(index: mtf.Tensor, *features: mtf.Tensor) -> Tensors:
        graph.microbatch = Microbatch(index, count)
        found = fn(dict(zip(batch, features, strict=True)))
        graph.microbatch = None
        keys.extend(found)
        return list(found.values())

    def total(body: Subgraph, *more: mtf.Tensor) -> Tensors:
        return repeat(
            mesh,
            dim,
            lambda turn, _: LoopValues(
                summed=Call(body, [turn.index, *map(turn.of, parts), *more]).outputs
            ),
        ).summed

    def from_data_alone(x: mtf.Tensor) -> bool:
        sources = (y.operation for op in needed_operations(body.operations, [x]) for y in op.inputs)
        return not any(isinstance(op, mtf.Variable) for op in sources)

    like = [parameter(x, x.shape - dim) for x in parts]
    body = Subgraph.trace(one, mtf.constant(mesh, 0, dtype=tf.int32), *like)
    divisors = [op.outputs[0] for op in body.operations if isinstance(op, _Divisor)]
    divisors = list(filter(from_data_alone, divisors))
    averages = [x / count for x in total(replace(body, outputs=divisors))] if divisors else []
    given_them = replace(body, parameters=[*body.parameters, *divisors])
    return dict(zip(keys, total(given_them, *averages), strict=True))
