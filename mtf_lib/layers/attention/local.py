"""Attention to a sliding window, and what all kinds of local attention share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.halos import with_halo
from mtf_lib.layers.attention.full import SelfAttention, written
from mtf_lib.layers.context import Context, State, Tokens
from mtf_lib.system.checks import check_count

_MOST_BLOCKS_IN_A_HALO = 4


@dataclass(frozen=True, kw_only=True)
class NearbyAttention(SelfAttention, ABC):
    """Whole rows are computed in blocks with a halo. Decoding keeps a ring buffer."""

    @abstractmethod
    def _is_near(self, query: tf.Tensor, key: tf.Tensor, context: Context) -> tf.Tensor:
        """Whether a token at the index `query` may see one at `key`, causality aside."""

    @abstractmethod
    def _reach(self, context: Context) -> int:
        """How many of the last tokens, itself included, hold all that a token can see."""

    def _visible(self, context: Context, tokens: Tokens, memory: Tokens) -> mtf.Tensor:
        return ops.elementwise(
            lambda seen, key, query: seen & self._is_near(query, key, context),
            context.visible(tokens, memory),
            memory.index,
            tokens.index,
        )

    def _in_blocks(
        self, query: mtf.Tensor, kv: State, context: Context, size: int, before: int, after: int
    ) -> mtf.Tensor:
        """Indices count from the start of a block's halo."""
        (length,) = context.tokens.index.shape
        blocks, block = mtf.Dimension("length", length.size // size), mtf.Dimension("_block", size)

        def in_blocks(x: mtf.Tensor) -> mtf.Tensor:
            return mtf.replace_dimensions(x, length, [blocks, block])

        def in_windows(x: mtf.Tensor) -> mtf.Tensor:
            windows = with_halo(in_blocks(x), blocks, block, before, after)
            return mtf.rename_dimension(windows, block.name, "memory_length")

        window = mtf.Dimension("memory_length", before + size + after)
        tokens = context.tokens.mapped(in_blocks, ops.indices(query.mesh, block) + before)
        memory = context.tokens.mapped(in_windows, ops.indices(query.mesh, window))
        order = [query.shape[0], *self.kv_heads, blocks, window, query.shape[-1]]
        kv = tuple(mtf.transpose(in_windows(x), order) for x in kv)
        return mtf.reshape(self._read(in_blocks(query), kv, context, tokens, memory), query.shape)

    def _first_state(self, kv: State, context: Context) -> State:
        *leading, memory, d_kv = kv[0].shape
        ring = mtf.Dimension("memory_length", min(self._reach(context), context.cache_size or 0))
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


@dataclass(frozen=True, kw_only=True)
class LocalAttention(NearbyAttention):
    """Sees the last `radius` tokens, itself included, and in an encoder the next `radius` too.

    Its cost is linear in the length.
    """

    radius: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("LocalAttention.radius", self.radius)

    def _is_near(self, query: tf.Tensor, key: tf.Tensor, context: Context) -> tf.Tensor:
        return (key - query > -self.radius) & (key - query <= self.radius)

    def _reach(self, context: Context) -> int:
        return self.radius

    def _rows(self, query: mtf.Tensor, kv: State, context: Context) -> mtf.Tensor:
        (length,) = context.tokens.index.shape
        # The mesh has no say in the size, since dropout depends on it.
        size = ops.largest_divisor(length.size, self.radius)
        after = self.radius * context.bidirectional
        if self.radius + size + after >= length.size or size * _MOST_BLOCKS_IN_A_HALO < self.radius:
            return super()._rows(query, kv, context)
        return self._in_blocks(query, kv, context, size, self.radius, after)
