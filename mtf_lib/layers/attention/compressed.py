"""Attention to means of consecutive tokens."""

from dataclasses import KW_ONLY, dataclass, field

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.layers.attention.heads import Heads
from mtf_lib.layers.context import Context, Output, State, Tokens, as_memory
from mtf_lib.system.checks import check_count

MAX_FACTOR = 256


@dataclass(frozen=True)
class CompressedAttention(Heads):
    """Keys and values come from pools of `factor` tokens, counted from each example's start.

    A pool is seen once it is complete. Pools end at least `factor` apart, so the one that ends at
    an index of the row has the slot `index // factor` to itself.
    """

    _: KW_ONLY
    factor: int = 4
    extra_logit: bool = field(default=True, init=False)  # The first tokens see no pool.

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("CompressedAttention.factor", self.factor, most=MAX_FACTOR)

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        kv, memory, state = self._step(x, context, state) if state else self._rows(x, context)
        attended = self.attend(self.query(x), kv, context.visible(context.tokens, memory), context)
        return Output(self.output(attended, x.shape[-1]), state)

    def _place_in_pool(self, tokens: Tokens) -> mtf.Tensor:
        return mtf.mod(tokens.position, self.factor)

    def _rows(self, x: mtf.Tensor, context: Context) -> tuple[State, Tokens, State]:
        tokens, (length,) = context.tokens, context.tokens.index.shape
        place = self._place_in_pool(tokens)
        total = x
        for back in range(1, self.factor):
            earlier = mtf.shift(x, back, length, wrap=False)
            total += ops.select(mtf.greater_equal(place, back), earlier, 0)
        ends = mtf.logical_and(mtf.equal(place, self.factor - 1), mtf.not_equal(tokens.segment, 0))

        def in_slots(y: mtf.Tensor) -> mtf.Tensor:
            y = ops.select(ends, y, 0)
            if spare := -length.size % self.factor:
                y = mtf.pad(y, [0, spare], "length")
            slots = mtf.Dimension("length", (length.size + spare) // self.factor)
            pool = mtf.Dimension("_pool", self.factor)
            y = mtf.replace_dimensions(y, y.shape.get_dim_by_name("length"), [slots, pool])
            return mtf.reduce_sum(y, reduced_dim=pool)

        kv = self.as_memory(self.keys_and_values(in_slots(total) / self.factor))
        pools = tokens.mapped(in_slots, in_slots(mtf.broadcast(tokens.index, ends.shape)))
        memory = pools.mapped(as_memory, as_memory(pools.index))
        if context.cache_size is None:
            return kv, memory, ()
        room = [0, -(-context.cache_size // self.factor) - kv[0].shape[-2].size]
        cache = tuple(mtf.pad(y, room, "memory_length") for y in kv)
        return kv, memory, (ops.last(total, length), *cache)

    def _step(self, x: mtf.Tensor, context: Context, state: State) -> tuple[State, Tokens, State]:
        """The state is the sum of the open pool, and then the keys and values."""
        tokens, (total, *cache) = context.tokens, state
        total = ops.select(mtf.not_equal(self._place_in_pool(tokens), 0), total, 0) + x
        start = ops.elementwise(tf.subtract, tokens.index, tokens.position)
        end = ops.elementwise(
            lambda first, slot: slot * self.factor + (first - 1) % self.factor,
            start,
            ops.indices(x.mesh, cache[0].shape[-2]),
        )
        still_open = mtf.not_equal(end, tokens.index)
        new = self.keys_and_values(total / self.factor)
        kv = tuple(ops.select(still_open, *pair) for pair in zip(cache, new, strict=True))
        position = end - start
        real = mtf.cast(mtf.greater_equal(position, 0), tf.int32)
        return kv, Tokens(real, position, end), (total, *kv)
