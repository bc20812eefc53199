"""Attention to all of a token's own example, or to all of its input."""

import functools
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.fused_attention import FusedAttention
from mtf_lib.layers.attention.heads import Heads
from mtf_lib.layers.attention.recording import is_recording
from mtf_lib.layers.attention.relative import RelativePositions
from mtf_lib.layers.attention.ring import MaskAndBias, attend_in_a_ring, has_split_length
from mtf_lib.layers.attention.rotary import Rotary
from mtf_lib.layers.context import (
    Context,
    EncoderOutput,
    FixedState,
    GrowingState,
    Output,
    State,
    Tokens,
)
from mtf_lib.system.checks import check_part
from mtf_lib.system.errors import UserError


@dataclass(frozen=True, kw_only=True)
class SelfAttention(Heads):
    """Attention within each packed example. It is causal in a decoder."""

    rotary: Rotary | None = None
    relative: RelativePositions | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        name = type(self).__name__
        check_part(f"{name}.rotary", self.rotary or Rotary(), Rotary)
        check_part(f"{name}.relative", self.relative or RelativePositions(), RelativePositions)
        if self.rotary and self.shared_kv:
            raise UserError(f"{name}.shared_kv cannot go with rotary, which turns only the keys.")

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        query, kv = self.query(x), self.keys_and_values(x)
        if self.rotary:
            query, key = (self.rotary(y, context.tokens.position) for y in (query, kv[0]))
            kv = (key, kv[1])
        if state:
            attended, state = self._step(query, kv, context, state)
        else:
            attended = (self._whole_rows if is_recording() else self._rows)(query, kv, context)
            if context.cache_size is not None:
                state = self._first_state(self.as_memory(kv), context)
        return Output(self.output(attended, x.shape[-1]), state)

    def _visible(self, context: Context, tokens: Tokens, memory: Tokens) -> mtf.Tensor:
        return context.visible(tokens, memory)

    def _sight(self, context: Context, tokens: Tokens, memory: Tokens) -> MaskAndBias:
        bias = None
        if self.relative:
            bias = self.relative(tokens.index, memory.index, self.query_heads, context)
        return self._visible(context, tokens, memory), bias

    def _read(
        self, query: mtf.Tensor, kv: State, context: Context, tokens: Tokens, memory: Tokens
    ) -> mtf.Tensor:
        visible, bias = self._sight(context, tokens, memory)
        return self.attend(query, kv, visible, context, bias)

    def _rows(self, query: mtf.Tensor, kv: State, context: Context) -> mtf.Tensor:
        if has_split_length(query):
            sight = functools.partial(self._sight, context)
            return attend_in_a_ring(self, query, kv, context, context.tokens, sight)
        if self._can_fuse(query, context):
            segment = mtf.broadcast(context.tokens.segment, query.shape.dims[:2])
            return FusedAttention(query, kv[0], kv[-1], segment, causal=context.causal).outputs[0]
        return self._whole_rows(query, kv, context)

    def _can_fuse(self, query: mtf.Tensor, context: Context) -> bool:
        """A kernel knows segments and causality alone, and could not reproduce our dropout."""
        return not (
            (context.training and self.dropout_rate)
            or self.relative
            or self.extra_logit
            or context.tokens.prefix is not None
            or type(self)._visible is not SelfAttention._visible  # noqa: SLF001
            or query.shape.dimension_names[:2] != ["batch", "length"]
            or query.graph.placement.ways("d_kv") > 1
        )

    def _whole_rows(self, query: mtf.Tensor, kv: State, context: Context) -> mtf.Tensor:
        return self._read(query, self.as_memory(kv), context, context.tokens, context.memory)

    def _first_state(self, kv: State, context: Context) -> State:
        room = [0, context.cache_size - kv[0].shape[-2].size]
        return GrowingState(mtf.pad(x, room, "memory_length") for x in kv)

    def _step(
        self, query: mtf.Tensor, kv: State, context: Context, state: State
    ) -> tuple[mtf.Tensor, State]:
        state = written(state, kv, context.tokens.index)
        return self._read(query, state, context, context.tokens, context.memory), state


def written(caches: State, entries: State, slot: mtf.Tensor) -> State:
    return tuple(ops.write(cache, new, slot) for cache, new in zip(caches, entries, strict=True))


@dataclass(frozen=True)
class CrossAttention(Heads):
    """A decoder's attention to the encoded input of the same example."""

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        if context.encoded is None:
            raise UserError("CrossAttention belongs in the decoder of an EncoderDecoder.")
        encoded, query = context.encoded, self.query(x)

        def sight(tokens: Tokens, memory: Tokens | EncoderOutput) -> MaskAndBias:
            return mtf.equal(tokens.segment, memory.segment), None

        if has_split_length(x):
            segment = mtf.rename_dimension(encoded.segment, "memory_length", "length")
            index = ops.indices(x.mesh, segment.shape[-1])
            source, kv = Tokens(segment, segment, index), self.keys_and_values(encoded.value)
            attended = attend_in_a_ring(self, query, kv, context, source, sight)
        else:
            kv = state or self.as_memory(self.keys_and_values(encoded.value))
            attended = self.attend(query, kv, sight(context.tokens, encoded)[0], context)
        return Output(self.output(attended, x.shape[-1]), FixedState(kv))
