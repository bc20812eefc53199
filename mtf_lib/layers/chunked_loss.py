"""The output product and its loss, a few tokens at a time, so that the logits are never all held.

Training takes each chunk's gradients while its logits are at hand, so nothing is computed twice.
"""

import math
from collections.abc import Callable

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.repeat import Iteration, LoopValues, repeat
from mtf_lib.core.subgraph import Tensors
from mtf_lib.layers.embedding import logits_of
from mtf_lib.layers.losses import TokenLosses

_MOST_CHUNKS, _LEAST_LOGITS = 8, 2**21
_MOST_LOGITS_WITHOUT_GRADIENTS = 2**24
_CHUNKS, _WITHIN = "_chunks", "_length"


def chunk_count(features: mtf.Tensor, table: mtf.Tensor, wanted: int | None) -> int:
    """At most `wanted`. Each chunk adds to the table's gradient, so by default it has twice as
    many logits as the table has weights, or more.
    """
    placement, length = features.graph.placement, features.shape[1]
    if placement.ways(length.name) > 1:
        return 1
    if wanted is None:
        tokens = math.prod(placement.slice_shape(features.shape)[:-1])
        ids, width = placement.slice_shape(table.shape)
        wanted = min(_MOST_CHUNKS, tokens // (2 * width), tokens * ids // _LEAST_LOGITS)
    return ops.largest_divisor(length.size, max(wanted, 1))


def chunk_count_without_gradients(
    features: mtf.Tensor, table: mtf.Tensor, wanted: int | None
) -> int:
    """At least as many as training takes. With no gradient to add up, more cost little."""
    placement, length = features.graph.placement, features.shape[1]
    if placement.ways(length.name) > 1:
        return 1
    tokens = math.prod(placement.slice_shape(features.shape)[:-1])
    logits = tokens * placement.slice_shape(table.shape)[0]
    by_size = ops.largest_divisor(length.size, math.ceil(logits / _MOST_LOGITS_WITHOUT_GRADIENTS))
    return max(by_size, chunk_count(features, table, wanted))


def _divided(x: mtf.Tensor, count: int) -> mtf.Tensor:
    """From [batch, length, ...] to [chunks, batch, length of a chunk, ...]."""
    batch, length, *rest = x.shape.dims
    chunks, within = mtf.Dimension(_CHUNKS, count), mtf.Dimension(_WITHIN, length.size // count)
    x = mtf.reshape(x, [batch, chunks, within, *rest])
    return mtf.transpose(x, [chunks, batch, within, *rest])


def _joined(x: mtf.Tensor) -> mtf.Tensor:
    """The reverse of `_divided`."""
    chunks, batch, within, *rest = x.shape.dims
    length = mtf.Dimension("length", chunks.size * within.size)
    return mtf.reshape(mtf.transpose(x, [batch, chunks, within, *rest]), [batch, length, *rest])


def mapped_in_chunks(
    count: int,
    fn: Callable[..., Tensors],
    features: mtf.Tensor,
    table: mtf.Tensor,
    *more: mtf.Tensor,
) -> Tensors:
    """`fn(logits, *more)`, whose results and `more` are [batch, length]."""
    parts = [_divided(x, count) for x in (features, *more)]

    def one_chunk(turn: Iteration, _: Tensors) -> LoopValues:
        x, *rest = map(turn.of, parts)
        return LoopValues(stacked=fn(logits_of(x, table), *rest))

    return list(map(_joined, repeat(features.mesh, parts[0].shape[0], one_chunk).stacked))


def summed_in_chunks(
    count: int,
    score: Callable[[mtf.Tensor, mtf.Tensor], TokenLosses],
    features: mtf.Tensor,
    table: mtf.Tensor,
    targets: mtf.Tensor,
    scored: mtf.Tensor,
) -> tuple[mtf.Tensor, mtf.Tensor]:
    """The objective's sum over the `scored` tokens, and every token's nats.

    `score` takes logits and targets. `features` is [batch, length, d_model].
    """
    parts = [_divided(x, count) for x in (features, targets, scored)]

    def one_chunk(turn: Iteration, _: Tensors) -> LoopValues:
        x, own_targets, own_scored = map(turn.of, parts)
        losses = score(logits := logits_of(x, table), own_targets)
        total = mtf.reduce_sum(ops.select(own_scored, losses.objective, 0))
        of_x, of_logits = mtf.gradients([total], [x, logits])
        # In the table's own order, a CPU would first have to transpose the logits.
        of_table = mtf.einsum([x, of_logits], table.shape.dims[::-1])
        of_table = ops.cast_before_summing(of_table, tf.float32)
        return LoopValues(summed=[total, of_table], stacked=[losses.nats, of_x])

    found = repeat(features.mesh, parts[0].shape[0], one_chunk)
    (total, of_table), (nats, of_features) = found.summed, found.stacked

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor | None]:
        return [
            _joined(ops.scaled_before_summing(of_features, dy, like=of_features)),
            ops.scaled_before_summing(of_table, dy, like=table),
        ]

    objective = ops.GivenGradient(total, [features, table], gradient).outputs[0]
    return objective, mtf.stop_gradient(_joined(nats))
