"""Attention over a split `length` (Liu et al., 2023).

Each device keeps its queries while the blocks of keys and values go round. The softmax is added
up block by block, and the gradient computes each block again, so no device holds a whole row.
"""

from collections.abc import Callable, Sequence

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.repeat import Iteration, LoopValues, repeat, zeros_like
from mtf_lib.core.subgraph import Call, Subgraph, Tensors
from mtf_lib.layers.attention.heads import Heads
from mtf_lib.layers.context import Context, State, Tokens

# Which of the memory each token may attend to, and a bias for the logits.
MaskAndBias = tuple[mtf.Tensor, mtf.Tensor | None]


def has_split_length(x: mtf.Tensor) -> bool:
    return "length" in x.shape.dimension_names and x.graph.placement.ways("length") > 1


def _in_blocks(x: mtf.Tensor, blocks: mtf.Dimension, name: str) -> mtf.Tensor:
    length = x.shape.get_dim_by_name("length")
    x.graph.placement.check_shapes([[length]])
    return mtf.replace_dimensions(
        x, length, [blocks, mtf.Dimension(name, length.size // blocks.size)]
    )


def _passed_on(blocks: mtf.Dimension, tensors: Tensors) -> list[mtf.Tensor]:
    return [mtf.shift(x, 1, blocks, wrap=True) for x in tensors]


def attend_in_a_ring(
    heads: Heads,
    query: mtf.Tensor,
    kv: State,
    context: Context,
    source: Tokens,
    sight: Callable[[Tokens, Tokens], MaskAndBias],
) -> mtf.Tensor:
    """As `heads.attend`. `kv` and their tokens, `source`, are along `length` too."""
    blocks = mtf.Dimension("length", query.graph.placement.ways("length"))
    leading, d_kv = [query.shape[0], *heads.kv_heads], query.shape[-1]
    rows = list(dict.fromkeys([*leading, *heads.query_heads]))

    def arranged(x: mtf.Tensor, first: Sequence[mtf.Dimension], name: str) -> mtf.Tensor:
        x = _in_blocks(x, blocks, name)
        return mtf.transpose(x, [*first, blocks, x.shape.get_dim_by_name(name), d_kv])

    def own(x: mtf.Tensor) -> mtf.Tensor:
        return _in_blocks(x, blocks, "_block")

    tokens, queries = (
        context.tokens.mapped(own, own(context.tokens.index)),
        arranged(query, rows, "_block"),
    )
    labels = [source.segment, source.index, *filter(None, [source.prefix])]
    travelling = [arranged(x, leading, "memory_length") for x in kv]
    travelling += [_in_blocks(x, blocks, "memory_length") for x in labels]
    (length,), (memory_length,) = context.tokens.index.shape, source.index.shape

    def one_block(old_peak: mtf.Tensor, *held: mtf.Tensor) -> Tensors:
        key, value, (segment, index, *prefix) = held[0], held[len(kv) - 1], held[len(kv) :]
        memory, along = Tokens(segment, index, index, *prefix), index.shape[-1]
        visible, bias = sight(tokens, memory)
        logits = mtf.einsum([queries, key], queries.shape - d_kv + along)
        if bias is not None:
            logits += mtf.cast(bias, logits.dtype)
        scores = ops.elementwise(
            lambda x, seen: tf.where(seen, x, tf.float32.min),
            mtf.cast(logits, tf.float32),
            visible,
            gradient=lambda dy: [dy, None],
        )
        peak = mtf.stop_gradient(mtf.maximum(old_peak, mtf.reduce_max(scores, reduced_dim=along)))
        weights = kept = mtf.exp(scores - peak)
        if context.random and heads.dropout_rate:
            at = {length: tokens.index, mtf.Dimension(along.name, memory_length.size): index}
            keep = context.random.bernoulli("dropout", [*rows, *at], 1 - heads.dropout_rate, at)
            kept = context.dropout(weights, heads.dropout_rate, keep)
        summed = mtf.einsum([mtf.cast(kept, value.dtype), value], queries.shape)
        return [peak, mtf.reduce_sum(weights, reduced_dim=along), mtf.cast(summed, tf.float32)]

    def filled(value: float) -> mtf.Tensor:
        return mtf.broadcast(mtf.constant(query.mesh, value), queries.shape - d_kv)

    peak = filled(0 if heads.extra_logit else tf.float32.min)
    block = Subgraph.trace(one_block, peak, *travelling)
    attended = _Ring(block, blocks, travelling, len(kv), peak, filled(float(heads.extra_logit)))
    shape = own(query).shape
    return mtf.reshape(
        mtf.transpose(mtf.cast(attended.outputs[0], query.dtype), shape), query.shape
    )


class _Ring(ops.GivenGradient):
    """`block` maps (peak, *travelling) to a new peak, and sums of weights and of values below it.

    The first `floats` of `travelling` have gradients.
    """

    def __init__(
        self,
        block: Subgraph,
        blocks: mtf.Dimension,
        travelling: Tensors,
        floats: int,
        peak: mtf.Tensor,
        total: mtf.Tensor,
    ) -> None:
        self._block, self._blocks = block, blocks
        self._travelling, self._floats = travelling, floats
        self._turns = mtf.Dimension("_ring", blocks.size)

        def forward(_: Iteration, carried: Tensors) -> LoopValues:
            old_peak, old_total, old_sum, *held = carried
            peak, total, summed = Call(block, [old_peak, *held]).outputs
            shrunk = mtf.exp(old_peak - peak)
            sums = [old_total * shrunk + total, old_sum * shrunk + summed]
            return LoopValues([peak, *sums, *_passed_on(blocks, held)])

        first = [peak, total, zeros_like(block.outputs[-1]), *travelling]
        found = repeat(peak.mesh, self._turns, forward, first).carried
        self._peak, self._total, summed = map(mtf.stop_gradient, found[:3])
        self._attended = summed / self._total
        super().__init__(self._attended, [*travelling[:floats], *block.captured], self._gradients)

    def _gradients(self, dy: mtf.Tensor) -> list[mtf.Tensor | None]:
        block, floats = self._block, self._floats
        d_sum = dy / self._total
        d_total = -mtf.reduce_sum(d_sum * self._attended, output_shape=self._total.shape)
        backward = block.backward([1, 2], keep_products=False)
        moving = block.parameters[1:][:floats]
        staying = [x for x in block.captured if x in backward.sources]

        def one_turn(_: Iteration, carried: Tensors) -> LoopValues:
            totals, held = carried[:floats], carried[floats:]
            given = dict(zip(block.parameters, [self._peak, *held], strict=True))
            arguments = [*(given.get(x, x) for x in backward.reads), d_total, d_sum]
            dx = dict(zip(backward.sources, Call(backward.body, arguments).outputs, strict=True))
            totals = [y + mtf.cast(dx[x], tf.float32) for x, y in zip(moving, totals, strict=True)]
            summed = [mtf.cast(dx[x], tf.float32) for x in staying]
            return LoopValues(_passed_on(self._blocks, [*totals, *held]), summed)

        first = [zeros_like(mtf.cast(x, tf.float32)) for x in self._travelling[:floats]]
        found = repeat(dy.mesh, self._turns, one_turn, [*first, *self._travelling])
        sums = dict(zip([*moving, *staying], [*found.carried[:floats], *found.summed], strict=True))
        return [sums.get(x) and mtf.cast(sums[x], x.dtype) for x in (*moving, *block.captured)]
