"""Attention to means of consecutive tokens."""

import math
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, NamedTuple

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.layers.attention.heads import Heads
from mtf_lib.layers.attention.key_values import KeyValues
from mtf_lib.layers.attention.mask import Mask
from mtf_lib.layers.context import Context, Output, State
from mtf_lib.layers.tokens import Tokens, as_memory
from mtf_lib.system.settings import Whole

MAX_FACTOR = 256


class _Pools(NamedTuple):
    """The pools that queries may attend to, along `memory_length`.

    Attributes:
        last_tokens: The token at which each pool ends, which decides who sees it.
        state: For decoding, the sum of the inputs in the open pool, and then the keys and values.
    """

    key_values: KeyValues
    last_tokens: Tokens
    state: State = ()


@dataclass(frozen=True)
class CompressedAttention(Heads):
    """Keys and values come from pools of `factor` tokens, counted from each example's start.

    A pool is seen once it is complete. Pools end at least `factor` apart, so the one that ends at
    an index of the row has the slot `index // factor` to itself.

    Attributes:
        factor: The tokens that each mean covers.
    """

    _: KW_ONLY
    factor: Annotated[int, Whole(most=MAX_FACTOR)] = 4
    extra_logit: bool = field(default=True, init=False)  # The first tokens see no pool.

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        """Lets each token of `x` attend to pools, the means of `factor` consecutive tokens.

        With a `state` it is a decoding step, which adds its token to the cached pools.
        """
        pools = self._add_to_pools(x, context, state) if state else self._pool_rows(x, context)
        mask = Mask(context.tokens, pools.last_tokens, context.causal)
        attended = self._attend(self.project_query(x), pools.key_values, mask, context)
        return Output(self.project_output(attended, x.shape[-1]), pools.state)

    def _place_in_pool(self, tokens: Tokens) -> mtf.Tensor:
        """Each token's offset in its pool, a run of `factor` consecutive tokens of its example."""
        return mtf.mod(tokens.position, self.factor)

    def _to_slots(self, x: mtf.Tensor, ends_pool: mtf.Tensor) -> mtf.Tensor:
        """Downsamples `length` by `factor`, keeping `x` at the tokens where `ends_pool` is true.

        Each run of `factor` places in the row becomes one slot. At most one pool of tokens ends in
        a run, and a slot in which none does has zeros.
        """
        length = x.shape.get_dim_by_name("length")
        slots = mtf.Dimension("length", math.ceil(length.size / self.factor))
        pool = mtf.Dimension("_pool", self.factor)
        x = ops.select(ends_pool, x, 0)
        missing = slots.size * pool.size - length.size
        if missing:
            x = mtf.pad(x, [0, missing], "length")
        x = mtf.replace_dimensions(x, x.shape.get_dim_by_name("length"), [slots, pool])
        return mtf.reduce_sum(x, reduced_dim=pool)

    def _pool_rows(self, x: mtf.Tensor, context: Context) -> _Pools:
        """Averages each `factor` tokens of an example, and projects the means to keys and values.

        `x` is [batch, length, d_model]. Also returns the last token of each such pool, for the
        mask, and if decoding follows, its state: the last pool's running sum and the cache.
        """
        tokens = context.tokens
        (length,) = tokens.index.shape
        place = self._place_in_pool(tokens)
        pool_sum = x  # For each token, the sum of its pool up to it.
        for distance in range(1, self.factor):
            earlier = mtf.shift(x, distance, length, wrap=False)
            pool_sum += ops.select(mtf.greater_equal(place, distance), earlier, 0)
        is_last = mtf.equal(place, self.factor - 1)
        ends_pool = mtf.logical_and(is_last, mtf.not_equal(tokens.segment, 0))

        def to_memory(y: mtf.Tensor) -> mtf.Tensor:
            return as_memory(self._to_slots(y, ends_pool))

        means = self._to_slots(pool_sum, ends_pool) / self.factor
        key_values = self.project_key_values(means).as_memory()
        index = mtf.broadcast(tokens.index, ends_pool.shape)
        last_tokens = tokens.mapped(to_memory, to_memory(index))
        if context.cache_size is None:
            return _Pools(key_values, last_tokens)
        cache = key_values.pad_to(math.ceil(context.cache_size / self.factor))
        return _Pools(key_values, last_tokens, (ops.last(pool_sum, length), *cache.tensors))

    def _add_to_pools(self, x: mtf.Tensor, context: Context, state: State) -> _Pools:
        """One decoding step of pooling: adds the token `x` to the sum of its run of `factor`.

        `state` is that running sum, then the cached keys and values. A run that is now complete has
        its mean projected and cached. Returns the cache, the last token of each cached run, for the
        mask, and the new state.
        """
        token = context.tokens
        pool_sum, *cached = state
        cache = KeyValues.from_tensors(cached)
        continues_pool = mtf.not_equal(self._place_in_pool(token), 0)
        pool_sum = ops.select(continues_pool, pool_sum, 0) + x

        def index_of_last_token(start: tf.Tensor, slot: tf.Tensor) -> tf.Tensor:
            return slot * self.factor + (start - 1) % self.factor

        example_start = ops.elementwise(tf.subtract, token.index, token.position)
        slots = ops.indices(x.mesh, cache.memory_length)
        last_index = ops.elementwise(index_of_last_token, example_start, slots)
        is_unchanged = mtf.not_equal(last_index, token.index)
        new = self.project_key_values(pool_sum / self.factor)
        cache = KeyValues.from_tensors(
            ops.select(is_unchanged, old, entry)
            for old, entry in zip(cache.tensors, new.tensors, strict=True)
        )
        position = last_index - example_start
        # A row has one example while decoding, and all before it is padding.
        segment = mtf.cast(mtf.greater_equal(position, 0), tf.int32)
        return _Pools(cache, Tokens(segment, position, last_index), (pool_sum, *cache.tensors))
