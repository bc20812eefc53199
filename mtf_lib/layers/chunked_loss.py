"""The output product and its loss, a few tokens at a time, so that the logits are never all held.

Training takes each chunk's gradients while its logits are at hand, so nothing is computed twice.
"""

import math
from collections.abc import Callable

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.repeat import Iteration, LoopValues, repeat
from mtf_lib.core.subgraph import Tensors
from mtf_lib.layers.losses import TokenLosses
from mtf_lib.layers.matrices import Matrix

_MOST_CHUNKS = 8
_LEAST_LOGITS = 2**21
_MOST_LOGITS_WITHOUT_GRADIENTS = 2**24


def _tokens_on_a_device(hidden: mtf.Tensor) -> int:
    """The number of tokens in one device's slice of `hidden`, [batch, length, d_model]."""
    return math.prod(hidden.graph.placement.slice_shape(hidden.shape)[:-1])


def chunk_count(hidden: mtf.Tensor, table: Matrix, wanted: int | None) -> int:
    """The number of chunks along `length` in which training computes logits, to save memory.

    `hidden` is [batch, length, d_model], and `table` the output weights, [vocab, d_model]. The
    count divides the length, is at most `wanted`, and is 1 if `length` is split over devices.

    With `wanted` None it goes by size. Every chunk adds to the whole table's gradient, so a chunk
    gets at least twice as many logits as the table has weights.
    """
    placement = hidden.graph.placement
    length = hidden.shape[1]
    if placement.ways(length.name) > 1:
        return 1
    if wanted is None:
        tokens = _tokens_on_a_device(hidden)
        ids, width = placement.slice_shape(table.shape)
        wanted = min(_MOST_CHUNKS, tokens // (2 * width), tokens * ids // _LEAST_LOGITS)
    return ops.largest_divisor(length.size, max(wanted, 1))


def chunk_count_without_gradients(hidden: mtf.Tensor, table: Matrix, wanted: int | None) -> int:
    """The number of chunks along `length` in which evaluation computes logits, to save memory.

    `hidden` is [batch, length, d_model], `table` is [vocab, d_model], and `wanted` is the limit on
    training's count. With no gradients, chunks cost little, so large logits may get more chunks
    than in training. The count is 1 if `length` is split over devices.
    """
    placement = hidden.graph.placement
    length = hidden.shape[1]
    if placement.ways(length.name) > 1:
        return 1
    logits = _tokens_on_a_device(hidden) * placement.slice_shape(table.shape)[0]
    by_size = ops.largest_divisor(length.size, math.ceil(logits / _MOST_LOGITS_WITHOUT_GRADIENTS))
    return max(by_size, chunk_count(hidden, table, wanted))


def _split_into_chunks(x: mtf.Tensor, count: int) -> mtf.Tensor:
    """From [batch, length, ...] to [chunks, batch, length of a chunk, ...]."""
    batch, length, *rest = x.shape.dims
    chunks = mtf.Dimension("_chunks", count)
    within = mtf.Dimension("_length", length.size // count)
    x = mtf.reshape(x, [batch, chunks, within, *rest])
    return mtf.transpose(x, [chunks, batch, within, *rest])


def _join_chunks(x: mtf.Tensor) -> mtf.Tensor:
    """From [chunks, batch, length of a chunk, ...] back to [batch, length, ...]."""
    chunks, batch, within, *rest = x.shape.dims
    length = mtf.Dimension("length", chunks.size * within.size)
    return mtf.reshape(mtf.transpose(x, [batch, chunks, within, *rest]), [batch, length, *rest])


def map_in_chunks(
    count: int,
    fn: Callable[..., Tensors],
    hidden: mtf.Tensor,
    table: Matrix,
    *more: mtf.Tensor,
) -> Tensors:
    """Computes `fn(logits, *more)` in `count` chunks of `length`, never holding all the logits.

    The logits are `hidden`, [batch, length, d_model], times `table`, [vocab, d_model]. `more` and
    the results are [batch, length]. The backward pass computes each chunk's logits again.
    """
    chunked = [_split_into_chunks(x, count) for x in (hidden, *more)]

    def one_chunk(iteration: Iteration, _: Tensors) -> LoopValues:
        x, *rest = map(iteration.of, chunked)
        return LoopValues(stacked=fn(table.logits(x), *rest))

    results = repeat(hidden.mesh, chunked[0].shape[0], one_chunk)
    return list(map(_join_chunks, results.stacked))


def sum_in_chunks(
    count: int,
    score: Callable[[mtf.Tensor, mtf.Tensor], TokenLosses],
    hidden: mtf.Tensor,
    table: Matrix,
    targets: mtf.Tensor,
    mask: mtf.Tensor,
) -> tuple[mtf.Tensor, mtf.Tensor]:
    """Computes the summed loss in `count` chunks of `length`, never holding all the logits.

    The logits are `hidden`, [batch, length, d_model], times `table`, [vocab, d_model], and
    `score(logits, targets)` gives per-token losses. Each chunk's gradients are taken in the forward
    loop, so no logits are computed twice.

    Returns the objective summed over the tokens where `mask` is true, and each token's negative
    log-probability, [batch, length]. Only the sum has a gradient.
    """
    chunked = [_split_into_chunks(x, count) for x in (hidden, targets, mask)]

    def one_chunk(iteration: Iteration, _: Tensors) -> LoopValues:
        """One chunk's loss with its gradients, so that its logits need not be kept."""
        x, chunk_targets, chunk_mask = map(iteration.of, chunked)
        logits = table.logits(x)
        losses = score(logits, chunk_targets)
        total = mtf.reduce_sum(ops.select(chunk_mask, losses.objective, 0))
        dx, d_logits = mtf.gradients([total], [x, logits])
        if table.trained is None:
            return LoopValues(summed=[total], stacked=[losses.nats, dx])
        # In the table's own order, a CPU would first have to transpose the logits.
        d_table = mtf.einsum([x, mtf.cast(d_logits, x.dtype)], table.shape.dims[::-1])
        d_table = ops.cast_before_summing(d_table, tf.float32)
        return LoopValues(summed=[total, d_table], stacked=[losses.nats, dx])

    results = repeat(hidden.mesh, chunked[0].shape[0], one_chunk)
    total, *d_tables = results.summed
    nats, d_hidden = results.stacked
    tables = [] if table.trained is None else [table.trained]

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor | None]:
        """Scales the gradients that the forward loop has already computed by `dy`."""
        return [
            _join_chunks(ops.scaled_before_summing(d_hidden, dy, like=d_hidden)),
            *(
                ops.scaled_before_summing(dx, dy, like=x)
                for dx, x in zip(d_tables, tables, strict=True)
            ),
        ]

    objective = ops.GivenGradient(total, [hidden, *tables], gradient).outputs[0]
    return objective, mtf.stop_gradient(_join_chunks(nats))
