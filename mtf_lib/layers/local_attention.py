"""Attention to a sliding window."""

from dataclasses import dataclass

import numpy as np

from mtf_lib.core import ops
from mtf_lib.core.compat import mtf, tf
from mtf_lib.core.errors import check_count
from mtf_lib.layers.attention import SelfAttention, written
from mtf_lib.layers.context import Context, State, Tokens

_MOST_BLOCKS_IN_A_HALO = 4


@dataclass(frozen=True, kw_only=True)
class LocalAttention(SelfAttention):
    """Sees the last `radius` tokens, itself included, and in an encoder the next `radius` too.

    Long rows are computed in blocks with a halo, so the cost is linear in the length. Decoding
    keeps a ring buffer of `radius` slots.
    """

    radius: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("LocalAttention.radius", self.radius)

    def _visible(self, context: Context, tokens: Tokens, memory: Tokens) -> mtf.Tensor:
        return ops.elementwise(
            lambda seen, key, query: (
                seen & (key - query > -self.radius) & (key - query <= self.radius)
            ),
            context.visible(tokens, memory),
            memory.index,
            tokens.index,
        )

    def _rows(self, query: mtf.Tensor, kv: State, context: Context) -> mtf.Tensor:
        (length,) = context.tokens.index.shape
        # The mesh has no say in the size, since dropout depends on it.
        size = ops.largest_divisor(length.size, self.radius)
        width = size + self.radius * (2 if context.bidirectional else 1)
        if width >= length.size or size * _MOST_BLOCKS_IN_A_HALO < self.radius:
            return super()._rows(query, kv, context)
        blocks, block = mtf.Dimension("length", length.size // size), mtf.Dimension("_block", size)
        exchange = mtf.halo_exchange if context.bidirectional else mtf.left_halo_exchange

        def in_blocks(x: mtf.Tensor) -> mtf.Tensor:
            return mtf.replace_dimensions(x, length, [blocks, block])

        def in_windows(x: mtf.Tensor) -> mtf.Tensor:
            windows = exchange(in_blocks(x), blocks, block, self.radius)
            return mtf.rename_dimension(windows, block.name, "memory_length")

        window = mtf.Dimension("memory_length", width)
        tokens = context.tokens.mapped(in_blocks, ops.indices(query.mesh, block) + self.radius)
        memory = context.tokens.mapped(in_windows, ops.indices(query.mesh, window))
        order = [query.shape[0], *self.kv_heads, blocks, window, query.shape[-1]]
        kv = tuple(mtf.transpose(in_windows(x), order) for x in kv)
        return mtf.reshape(self._read(in_blocks(query), kv, context, tokens, memory), query.shape)

    def _first_state(self, kv: State, cache_size: int) -> State:
        *leading, memory, d_kv = kv[0].shape
        ring = mtf.Dimension("memory_length", min(self.radius, cache_size))
        last = memory.size - 1
        held = np.maximum(last - (last - np.arange(ring.size)) % ring.size, 0)
        shape = mtf.Shape([*leading, ring, d_kv])

        def to_ring(part: tf.Tensor) -> tf.Tensor:
            return tf.gather(part, held, axis=len(leading))

        return tuple(ops.on_slices(to_ring, [x], shape, x.dtype, name="ring") for x in kv)

    def _step(
        self, query: mtf.Tensor, kv: State, context: Context, state: State
    ) -> tuple[mtf.Tensor, State]:
        tokens, ring = context.tokens, state[0].shape[-2]
        state = written(state, kv, mtf.mod(tokens.index, ring.size))
        age = mtf.mod(tokens.index - ops.indices(query.mesh, ring), ring.size)
        position = ops.elementwise(tf.subtract, tokens.position, age)
        memory = Tokens(
            mtf.cast(mtf.greater_equal(position, 0), tf.int32), position, tokens.index - age
        )
        return self._read(query, state, context, tokens, memory), state
