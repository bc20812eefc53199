"""Attention over a split `length` (Liu et al., 2023).

Each device keeps its queries while the blocks of keys and values go round. The softmax is added
up block by block, and the gradient computes each block again, so no device holds a whole row.

Here the dimension `length` counts the blocks, one for each device. Within a block, queries stand
along `_block` and keys along `memory_length`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops, products
from mtf_lib.core.repeat import Iteration, LoopValues, repeat, zeros_like
from mtf_lib.core.subgraph import Call, Subgraph, Tensors
from mtf_lib.layers.attention.key_values import KeyValues, head_dims
from mtf_lib.layers.attention.mask import Mask
from mtf_lib.layers.context import Context
from mtf_lib.layers.tokens import Tokens

# Maps queries, keys and the mask between them to logits.
LogitsFormula = Callable[[mtf.Tensor, mtf.Tensor, Mask], mtf.Tensor]


class _SoftmaxSums(NamedTuple):
    """A softmax over some of the keys, before its division. All are float32, for each query.

    Attributes:
        peak: The largest logit so far.
        total: The sum of the weights `exp(logit - peak)`.
        weighted_values: The sum of the values, times those weights.
    """

    peak: mtf.Tensor
    total: mtf.Tensor
    weighted_values: mtf.Tensor


def _in_blocks(x: mtf.Tensor, blocks: mtf.Dimension, within: str) -> mtf.Tensor:
    """Cuts `length` into `blocks` and a dimension named `within`."""
    length = x.shape.get_dim_by_name("length")
    x.graph.placement.check_shapes([[length]])
    block = mtf.Dimension(within, length.size // blocks.size)
    return mtf.replace_dimensions(x, length, [blocks, block])


def _heads_in_blocks(x: mtf.Tensor, blocks: mtf.Dimension, within: str) -> mtf.Tensor:
    """Rearranges [batch, length, *heads, size] as [batch, *heads, blocks, within, size]."""
    x = _in_blocks(x, blocks, within)
    batch, *_, size = x.shape
    return mtf.transpose(x, [batch, *head_dims(x), blocks, x.shape.get_dim_by_name(within), size])


def _pass_to_next_device(blocks: mtf.Dimension, tensors: Tensors) -> list[mtf.Tensor]:
    """Sends each device's block of `tensors` to the next in the ring. `blocks` counts devices."""
    return [mtf.shift(x, 1, blocks, wrap=True) for x in tensors]


def _key_labels(mask: Mask) -> list[mtf.Tensor]:
    """The integers that go round the ring with the keys, so that each device can mask them.

    They are each key's segment (its packed example), its index in the row, and any flag for a
    bidirectional prefix, all along `length`.
    """
    if mask.same_tokens:
        keys = mask.queries
    else:

        def along_length(x: mtf.Tensor) -> mtf.Tensor:
            return mtf.rename_dimension(x, "memory_length", "length")

        length = mtf.Dimension("length", mask.keys.index.shape.size)
        keys = mask.keys.mapped(along_length, ops.indices(mask.keys.index.mesh, length))
    if keys.prefix is None:
        return [keys.segment, keys.index]
    return [keys.segment, keys.index, keys.prefix]


def _tokens_of_labels(
    segment: mtf.Tensor, index: mtf.Tensor, prefix: mtf.Tensor | None = None
) -> Tokens:
    """Rebuilds the keys' `Tokens` from the integers that went round the ring with them.

    No mask reads positions, so the index stands in for them.
    """
    return Tokens(segment, index, index, prefix)


def _hide(logits: mtf.Tensor, visible: mtf.Tensor) -> mtf.Tensor:
    """The logits, with the lowest float where they are not `visible`."""
    return ops.elementwise(
        lambda logit, is_visible: tf.where(is_visible, logit, tf.float32.min),
        logits,
        visible,
        # A hidden logit has the weight 0, so its gradient is 0 already.
        gradient=lambda dy: [dy, None],
    )


def _dropout_of_block(
    weights: mtf.Tensor, rate: float, row_mask: Mask, block_mask: Mask, context: Context
) -> mtf.Tensor:
    """Applies dropout to the attention weights of one block of queries and one of keys.

    It drops just what attention over whole rows would, so that splitting `length` changes no
    result. `row_mask` supplies the whole lengths, and `block_mask` this block's token indices.
    """
    if context.random is None or rate == 0:
        return weights
    (length,) = row_mask.queries.index.shape
    (memory_length,) = row_mask.keys.index.shape
    indices = {length: block_mask.queries.index, memory_length: block_mask.keys.index}
    whole_dims = [weights.shape[0], *head_dims(weights), length, memory_length]
    keep = context.random.bernoulli("dropout", whole_dims, 1 - rate, indices)
    return context.dropout(weights, rate, keep)


def attend_in_a_ring(
    query: mtf.Tensor,
    key_values: KeyValues,
    mask: Mask,
    context: Context,
    logits_of: LogitsFormula,
    extra_logit: bool,
    dropout_rate: float,
) -> mtf.Tensor:
    """Ring attention: softmax attention for a `length` that is split over devices.

    Each device keeps its queries, while blocks of keys and values pass from device to device and
    the softmax is accumulated. Inputs and result are [batch, length, *heads, size].
    `logits_of(queries, keys, mask)` gives the logits, and `extra_logit` adds a logit of 0 that has
    no value to the softmax.
    """
    blocks = mtf.Dimension("length", query.graph.placement.ways("length"))
    d_kv = query.shape[-1]
    d_value = key_values.value.shape[-1]

    def in_query_blocks(x: mtf.Tensor) -> mtf.Tensor:
        return _in_blocks(x, blocks, "_block")

    query_tokens = mask.queries.mapped(in_query_blocks, in_query_blocks(mask.queries.index))
    queries = _heads_in_blocks(query, blocks, "_block")
    per_query = queries.shape - d_kv
    floats = [_heads_in_blocks(x, blocks, "memory_length") for x in key_values.tensors]
    labels = [_in_blocks(x, blocks, "memory_length") for x in _key_labels(mask)]

    def attend_to_block(old_peak: mtf.Tensor, *visiting: mtf.Tensor) -> _SoftmaxSums:
        """The unnormalized softmax sums of this device's queries over one block of keys.

        `visiting` is that block's keys and values, then the integers that mask them. The sums are
        relative to the greater of `old_peak` and the block's largest logit.
        """
        block = KeyValues.from_tensors(visiting[: len(floats)])
        key_tokens = _tokens_of_labels(*visiting[len(floats) :])
        block_mask = replace(mask, queries=query_tokens, keys=key_tokens, same_tokens=False)
        logits = _hide(logits_of(queries, block.key, block_mask), block_mask.visible())
        block_peak = mtf.reduce_max(logits, reduced_dim=block.memory_length)
        peak = mtf.stop_gradient(mtf.maximum(old_peak, block_peak))
        weights = mtf.exp(logits - peak)
        kept = _dropout_of_block(weights, dropout_rate, mask, block_mask, context)
        kept = mtf.cast(kept, block.value.dtype)
        weighted = products.wide_product(kept, block.value, per_query + d_value)
        total = mtf.reduce_sum(weights, reduced_dim=block.memory_length)
        return _SoftmaxSums(peak, total, weighted)

    def for_each_query(value: float) -> mtf.Tensor:
        return mtf.broadcast(mtf.constant(query.mesh, value), per_query)

    # The extra logit is like a first key, whose logit is 0 and whose value is zeros.
    peak = for_each_query(0 if extra_logit else tf.float32.min)
    total = for_each_query(1.0 if extra_logit else 0.0)
    body = Subgraph.trace(attend_to_block, peak, *floats, *labels)
    (attended,) = _Ring(body, blocks, floats, labels, peak, total).outputs
    attended = mtf.cast(attended, query.dtype)
    attended = mtf.transpose(attended, in_query_blocks(query).shape - d_kv + d_value)
    return mtf.reshape(attended, query.shape - d_kv + d_value)


class _Ring(ops.GivenGradient):
    """The loop that takes each block of keys to each device, and a second one for the gradient.

    Args:
        body: Maps (the peak so far, *floats, *labels) to the `_SoftmaxSums` of that block.
        floats: The keys and values, which travel and have gradients.
        labels: The integers that travel with them.
        peak: With `total`, where the softmax stands before the first block.
    """

    def __init__(
        self,
        body: Subgraph,
        blocks: mtf.Dimension,
        floats: Tensors,
        labels: Tensors,
        peak: mtf.Tensor,
        total: mtf.Tensor,
    ) -> None:
        """Builds ring attention's forward loop, and registers a second loop as its gradient.

        `blocks` counts the devices, and `body` attends to one block of keys. `floats` are the keys
        and values that pass from device to device, and `labels` the integers that mask them. `peak`
        and `total` are the softmax's running maximum and sum before the first block.
        """
        self._body = body
        self._blocks = blocks
        self._floats = floats
        self._labels = labels
        self._hops = mtf.Dimension("_ring", blocks.size)
        no_values = zeros_like(_SoftmaxSums(*body.outputs).weighted_values)
        self._sums = self._sum_over_blocks(_SoftmaxSums(peak, total, no_values))
        self._attended = self._sums.weighted_values / self._sums.total
        super().__init__(self._attended, [*floats, *body.captured], self._gradients)

    def _sum_over_blocks(self, start: _SoftmaxSums) -> _SoftmaxSums:
        """Accumulates an online softmax from `start`, as every block of keys visits every device.

        Returns each query's largest logit, sum of weights and weighted values, with no gradient.
        """
        count = len(start)

        def one_hop(_: Iteration, carried: Tensors) -> LoopValues:
            """Adds the visiting block to the sums, rescaled to the new peak, and passes it on."""
            old = _SoftmaxSums(*carried[:count])
            visiting = carried[count:]
            new = _SoftmaxSums(*Call(self._body, [old.peak, *visiting]).outputs)
            rescale = mtf.exp(old.peak - new.peak)
            total = old.total * rescale + new.total
            weighted_values = old.weighted_values * rescale + new.weighted_values
            sums = _SoftmaxSums(new.peak, total, weighted_values)
            return LoopValues([*sums, *_pass_to_next_device(self._blocks, visiting)])

        end = repeat(start.peak.mesh, self._hops, one_hop, [*start, *self._floats, *self._labels])
        return _SoftmaxSums(*map(mtf.stop_gradient, end.carried[:count]))

    def _gradients(self, dy: mtf.Tensor) -> list[mtf.Tensor | None]:
        """Ring attention's backward pass: a second trip round the devices, recomputing each block.

        Returns the gradients of the keys and values, then of the outer tensors that the body reads,
        such as the queries and a bias. Those of keys and values travel with their block, and so are
        home after the last hop. The others are added up where they are.
        """
        body = self._body
        count = len(self._floats)
        d_weighted_values = dy / self._sums.total
        d_total = -mtf.reduce_sum(
            d_weighted_values * self._attended, output_shape=self._sums.total.shape
        )
        differentiated = [_SoftmaxSums._fields.index(x) for x in ("total", "weighted_values")]
        backward = body.backward(differentiated, keep_products=False)
        _peak, *visitors = body.parameters
        travelling = visitors[:count]
        staying = [x for x in body.captured if x in backward.sources]

        def one_hop(_: Iteration, carried: Tensors) -> LoopValues:
            """Adds this device's term to the visiting block's gradients, and passes both on."""
            sums_so_far = carried[:count]
            visiting = carried[count:]
            given = dict(zip(body.parameters, [self._sums.peak, *visiting], strict=True))
            reads = [given.get(x, x) for x in backward.reads]
            results = Call(backward.body, [*reads, d_total, d_weighted_values]).outputs
            gradient_of = dict(zip(backward.sources, results, strict=True))
            sums = [
                so_far + mtf.cast(gradient_of[x], tf.float32)
                for x, so_far in zip(travelling, sums_so_far, strict=True)
            ]
            return LoopValues(
                carried=_pass_to_next_device(self._blocks, [*sums, *visiting]),
                summed=[mtf.cast(gradient_of[x], tf.float32) for x in staying],
            )

        zeros = [zeros_like(mtf.cast(x, tf.float32)) for x in self._floats]
        end = repeat(dy.mesh, self._hops, one_hop, [*zeros, *self._floats, *self._labels])
        gradients = dict(zip(travelling, end.carried[:count], strict=True))
        gradients.update(zip(staying, end.summed, strict=True))
        sources = [*travelling, *body.captured]
        return [mtf.cast(gradients[x], x.dtype) if x in gradients else None for x in sources]
