"""Attention to a sliding window, and what all kinds of local attention share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.halos import with_halo
from mtf_lib.layers.attention.attend import uses_kernel
from mtf_lib.layers.attention.full import SelfAttention
from mtf_lib.layers.attention.key_values import KeyValues
from mtf_lib.layers.attention.mask import SlidingWindow, Window
from mtf_lib.layers.attention.recording import is_recording
from mtf_lib.layers.context import Context, State
from mtf_lib.layers.tokens import Tokens
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count

_MOST_BLOCKS_IN_A_HALO = 4
# For the fused kernel, a long row is cut into pieces of up to this many windows.
_WINDOWS_IN_A_PIECE = 4


@dataclass(frozen=True, kw_only=True)
class NearbyAttention(SelfAttention, ABC):
    """The base of the layers in which a token sees only those near it.

    Where it pays, rows are cut into blocks, and each block attends to itself and to a margin
    around it, its halo. Decoding keeps the latest keys and values in a ring buffer.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "area_width", "area_height":
            if getattr(self, name) > 1:
                raise UserError(
                    f"{type(self).__name__}.{name} must be 1. Areas need SelfAttention."
                )

    @abstractmethod
    def _window(self, context: Context) -> Window:
        """The rule for which keys are near enough to be seen, causality aside."""

    @abstractmethod
    def _reach(self, context: Context) -> int:
        """How many of the latest tokens, the current one included, the decoding cache needs."""

    @abstractmethod
    def _uses_blocks(self, context: Context) -> bool:
        """Whether to cut these rows into blocks. If not, the window masks whole rows."""

    @abstractmethod
    def _attend_in_blocks(
        self, query: mtf.Tensor, key_values: KeyValues, context: Context
    ) -> mtf.Tensor:
        """Computes attention within rows block by block, with no logits between distant tokens."""

    def _attend_within_rows(
        self, query: mtf.Tensor, key_values: KeyValues, context: Context
    ) -> mtf.Tensor:
        """Attends block by block where that pays, and else over whole rows under a mask.

        A recording of the weights needs whole rows too.
        """
        if is_recording() or not self._uses_blocks(context):
            return super()._attend_within_rows(query, key_values, context)
        return self._attend_in_blocks(query, key_values, context)

    def _attend_with_halos(
        self,
        query: mtf.Tensor,
        key_values: KeyValues,
        context: Context,
        *,
        block_size: int,
        before: int,
        after: int,
    ) -> mtf.Tensor:
        """Computes local attention by cutting `length` into blocks of `block_size` queries.

        Each block attends, under the mask, to its own keys and to a halo: `before` earlier and
        `after` later tokens. The result is shaped like `query`, with the values' last dimension.
        """
        (length,) = context.tokens.index.shape
        blocks = mtf.Dimension("length", length.size // block_size)
        block = mtf.Dimension("_block", block_size)
        window = mtf.Dimension("memory_length", before + block_size + after)

        def in_blocks(x: mtf.Tensor) -> mtf.Tensor:
            return mtf.replace_dimensions(x, length, [blocks, block])

        def in_windows(x: mtf.Tensor) -> mtf.Tensor:
            windows = with_halo(in_blocks(x), blocks, block, before, after)
            return mtf.rename_dimension(windows, block.name, window.name)

        def heads_in_windows(x: mtf.Tensor) -> mtf.Tensor:
            batch, *_, size = x.shape
            return mtf.transpose(in_windows(x), [batch, *self.kv_heads, blocks, window, size])

        # Indices count from the start of a block's halo, so that they are the same in all blocks.
        queries = context.tokens.mapped(in_blocks, ops.indices(query.mesh, block) + before)
        keys = context.tokens.mapped(in_windows, ops.indices(query.mesh, window))
        mask = self._mask(queries, keys, context)
        windows = key_values.mapped(heads_in_windows)
        attended = self._attend(in_blocks(query), windows, mask, context)
        return mtf.reshape(attended, [*query.shape.dims[:-1], attended.shape[-1]])

    def _start_cache(self, prompt: KeyValues, cache_size: int, context: Context) -> State:
        """The first key-value cache: a ring buffer of the prompts' last keys and values.

        It holds only as many tokens as can be attended to. Token i has the slot `i % size`.
        """
        ring = mtf.Dimension("memory_length", min(self._reach(context), cache_size))
        last_index = prompt.memory_length.size - 1
        age = (last_index - np.arange(ring.size)) % ring.size
        # A slot that no token has reached yet is masked, so it may hold any.
        index_in_slot = np.maximum(last_index - age, 0)

        def to_ring(x: mtf.Tensor) -> mtf.Tensor:
            *leading, _memory_length, size = x.shape
            return ops.on_slices(
                lambda part: tf.gather(part, index_in_slot, axis=len(leading)),
                [x],
                mtf.Shape([*leading, ring, size]),
                x.dtype,
                name="ring",
            )

        return prompt.mapped(to_ring).tensors

    def _add_to_cache(
        self, cache: KeyValues, new: KeyValues, context: Context
    ) -> tuple[KeyValues, Tokens]:
        """Writes one token's key and value, `new`, over the oldest in the ring buffer `cache`.

        Returns the new cache, and the segments and positions of its slots' tokens, for the mask.
        """
        token = context.tokens
        ring = cache.memory_length
        cache = cache.write(new, mtf.mod(token.index, ring.size))
        age = mtf.mod(token.index - ops.indices(token.index.mesh, ring), ring.size)
        position = ops.elementwise(tf.subtract, token.position, age)
        # A row has one example while decoding, and all before it is padding.
        segment = mtf.cast(mtf.greater_equal(position, 0), tf.int32)
        return cache, Tokens(segment, position, token.index - age)


@dataclass(frozen=True, kw_only=True)
class LocalAttention(NearbyAttention):
    """Sees the last `radius` tokens, itself included, and in an encoder the next `radius` too.

    Its cost is linear in the length.

    Attributes:
        radius: How many of the last tokens a token sees.
    """

    radius: Count = 128

    def _window(self, context: Context) -> Window:
        """The rule that a key is less than `radius` before its query, or at most that after it."""
        return SlidingWindow(self.radius)

    def _attend_within_rows(
        self, query: mtf.Tensor, key_values: KeyValues, context: Context
    ) -> mtf.Tensor:
        """Attends by the fused kernel if that can do what is asked, or else as other local layers.

        The kernel gets a short row whole, and a long one in pieces.
        """
        mask = self._mask(context.tokens, context.memory, context, same_tokens=True)
        options = self._bias(context), self.extra_logit, self.dropout_rate
        if not self._plain_options and uses_kernel(
            query, key_values.value, mask, context, *options
        ):
            (length,) = context.tokens.index.shape
            if length.size <= (_WINDOWS_IN_A_PIECE + 1) * self.radius:
                return self._attend(query, key_values, mask, context)
            piece_size = ops.largest_divisor(length.size, _WINDOWS_IN_A_PIECE * self.radius)
            if piece_size >= self.radius:
                return self._attend_in_pieces(query, key_values, context, piece_size)
        return super()._attend_within_rows(query, key_values, context)

    def _attend_in_pieces(
        self, query: mtf.Tensor, key_values: KeyValues, context: Context, piece_size: int
    ) -> mtf.Tensor:
        """Causal attention over a long row, cut into pieces that each become a row of their own.

        A piece begins with the `radius` tokens before it, whose own results are then dropped.
        """
        batch, length, *_ = query.shape
        pieces = mtf.Dimension("_pieces", length.size // piece_size)
        piece = mtf.Dimension("_piece", piece_size)
        rows = mtf.Dimension("batch", batch.size * pieces.size)
        row_length = mtf.Dimension("length", self.radius + piece_size)

        def as_rows(x: mtf.Tensor) -> mtf.Tensor:
            in_pieces = mtf.replace_dimensions(x, length, [pieces, piece])
            overlapping = with_halo(in_pieces, pieces, piece, self.radius, 0)
            return mtf.reshape(overlapping, [rows, row_length, *x.shape.dims[2:]])

        segment = as_rows(mtf.broadcast(context.tokens.segment, [batch, length]))
        index = ops.indices(query.mesh, row_length)
        # The kernel reads only the segments, so the index can stand in for the positions.
        tokens = Tokens(segment, position=index, index=index)
        mask = self._mask(tokens, tokens, context, same_tokens=True)
        attended = self._attend(as_rows(query), key_values.mapped(as_rows), mask, context)
        return mtf.reshape(mtf.slice(attended, self.radius, piece_size, "length"), query.shape)

    def _reach(self, context: Context) -> int:
        """How many of the latest tokens, the current one included, the decoding cache needs."""
        return self.radius

    def _block_size(self, context: Context) -> int:
        """The queries in each block: the largest divisor of the length that is at most `radius`.

        It must not depend on the device mesh, since the dropout that is drawn depends on it.
        """
        (length,) = context.tokens.index.shape
        return ops.largest_divisor(length.size, self.radius)

    def _lookahead(self, context: Context) -> int:
        """How many later tokens a token can see."""
        return self.radius if context.bidirectional else 0

    def _uses_blocks(self, context: Context) -> bool:
        """Whether attending block by block is cheaper than masking attention over whole rows.

        A block with its halos, the keys that it needs on either side, must be shorter than the row,
        and a halo may span only a few blocks.
        """
        (length,) = context.tokens.index.shape
        block_size = self._block_size(context)
        window_size = self.radius + block_size + self._lookahead(context)
        return window_size < length.size and self.radius <= block_size * _MOST_BLOCKS_IN_A_HALO

    def _attend_in_blocks(
        self, query: mtf.Tensor, key_values: KeyValues, context: Context
    ) -> mtf.Tensor:
        """Lets each block see itself, `radius` tokens before, and in an encoder as many after."""
        return self._attend_with_halos(
            query,
            key_values,
            context,
            block_size=self._block_size(context),
            before=self.radius,
            after=self._lookahead(context),
        )
