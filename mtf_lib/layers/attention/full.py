"""Attention to all of a token's own example, or to all of its input."""

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.layers.attention.areas import AreaWidth
from mtf_lib.layers.attention.attend import Bias
from mtf_lib.layers.attention.heads import Heads
from mtf_lib.layers.attention.key_values import KeyValues
from mtf_lib.layers.attention.mask import Mask, Window
from mtf_lib.layers.attention.relative import RelativePositions
from mtf_lib.layers.attention.relative_vectors import RelativeVectors
from mtf_lib.layers.attention.rotary import Rotary
from mtf_lib.layers.context import Context, FixedState, GrowingState, Output, State
from mtf_lib.layers.tokens import Tokens
from mtf_lib.system.checks import check_part
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import InstanceOf, Whole


@dataclass(frozen=True, kw_only=True)
class SelfAttention(Heads):
    """Attention within each packed example. It is causal in a decoder.

    Attributes:
        rotary: Turns queries and keys by their positions.
        relative: Adds a learned bias for the distance between a query and a key.
        relative_vectors: Adds learned vectors for that distance to keys and values.
        area_width: Above 1, it attends to every span of up to that many tokens.
        area_height: Above 1, an image's areas are rectangles of up to that many rows.
    """

    rotary: Rotary | None = None
    relative: RelativePositions | None = None
    relative_vectors: Annotated[RelativeVectors, InstanceOf(RelativeVectors)] | None = None
    area_width: AreaWidth = 1
    area_height: Annotated[int, Whole(most=8)] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        name = type(self).__name__
        if self.rotary:
            check_part(f"{name}.rotary", self.rotary, Rotary)
        if self.relative:
            check_part(f"{name}.relative", self.relative, RelativePositions)
        if self.rotary and self.shared_kv:
            raise UserError(f"{name}.shared_kv cannot go with rotary, which turns only the keys.")

    @property
    def _plain_options(self) -> dict[str, Any]:
        """Its areas and its relative vectors, if it has either."""
        if self.area_width == self.area_height == 1 and not self.relative_vectors:
            return {}
        areas = {"area_width": self.area_width, "area_height": self.area_height}
        return areas | {"vectors": self.relative_vectors or None}

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        """Applies multi-head self-attention, mapping [..., d_model] to the same.

        With a `state`, the cached keys and values, it decodes one token of each row. Without one it
        attends over whole sequences, and starts the cache if decoding will follow.
        """
        if self._plain_options:
            context.refuse_pages(self)
        query = self.project_query(x)
        if self.rotary:
            query = self.rotary(query, context.tokens.position)
        key_values = self._key_values(x, context)
        if context.paged:
            mask = self._mask(context.tokens, context.memory, context)
            attended = self._attend(query, context.paged.add(key_values), mask, context)
        elif state:
            cache, cached_tokens = self._add_to_cache(
                KeyValues.from_tensors(state), key_values, context
            )
            mask = self._mask(context.tokens, cached_tokens, context)
            attended = self._attend(query, cache, mask, context)
            state = cache.tensors
        else:
            attended = self._attend_within_rows(query, key_values, context)
            if context.cache_size is not None:
                state = self._start_cache(key_values.as_memory(), context.cache_size, context)
        return Output(self.project_output(attended, x.shape[-1]), state)

    def _key_values(self, x: mtf.Tensor, context: Context) -> KeyValues:
        """The keys and values of `x`, with the keys turned by any rotary positions."""
        key_values = self.project_key_values(x)
        if not self.rotary:
            return key_values
        return KeyValues(self.rotary(key_values.key, context.tokens.position), key_values.value)

    def _window(self, context: Context) -> Window | None:
        """The rule for which keys are near enough to be seen. None lets a query see any."""
        return None

    def _mask(
        self, queries: Tokens, keys: Tokens, context: Context, same_tokens: bool = False
    ) -> Mask:
        """Which keys each query sees: those of its example, within causality and any window."""
        window = self._window(context)
        return Mask(queries, keys, context.causal, window=window, same_tokens=same_tokens)

    def _bias(self, context: Context) -> Bias | None:
        """The function that gives the logits' bias for relative positions, if the layer has one."""
        if not self.relative:
            return None
        return functools.partial(self.relative, heads=self.query_heads, context=context)

    def _attend_within_rows(
        self, query: mtf.Tensor, key_values: KeyValues, context: Context
    ) -> mtf.Tensor:
        """Attends with all tokens at once. The tensors are [batch, length, *heads, size]."""
        mask = self._mask(context.tokens, context.memory, context, same_tokens=True)
        return self._attend(query, key_values, mask, context)

    def _start_cache(self, prompt: KeyValues, cache_size: int, context: Context) -> State:
        """The first key-value cache: the prompts' keys and values, padded to `cache_size` slots."""
        return GrowingState(prompt.pad_to(cache_size).tensors)

    def _add_to_cache(
        self, cache: KeyValues, new: KeyValues, context: Context
    ) -> tuple[KeyValues, Tokens]:
        """Writes one token's key and value, `new`, into `cache` at the token's index.

        Returns the new cache, and the segments and positions of its slots' tokens, for the mask.
        """
        return cache.write(new, context.tokens.index), context.memory


@dataclass(frozen=True)
class CrossAttention(Heads):
    """A decoder's attention to the encoded input of the same example.

    Attributes:
        area_width: Above 1, it attends to every span of up to that many tokens.
    """

    _: KW_ONLY
    area_width: AreaWidth = 1

    @property
    def _plain_options(self) -> dict[str, Any]:
        """Its areas, if it has any."""
        return {"area_width": self.area_width} if self.area_width > 1 else {}

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        """Lets each decoder token of `x`, [..., d_model], attend to its example's encoder output.

        The state for decoding is that output's keys and values, which are projected only once.
        """
        if self._plain_options:
            context.refuse_pages(self)
        encoded = context.encoded
        if context.paged:
            # Only the step that encodes writes these pages. Any other just needs their shapes.
            pages = context.paged.of_source(
                self.project_key_values(encoded.value if encoded else x)
            )
            mask = Mask(context.tokens, context.memory, causal=False)
            attended = self._attend(self.project_query(x), pages, mask, context)
            return Output(self.project_output(attended, x.shape[-1]))
        if encoded is None:
            raise UserError("CrossAttention belongs in the decoder of an EncoderDecoder.")
        query = self.project_query(x)
        if state:
            key_values = KeyValues.from_tensors(state)
        else:
            key_values = self.project_key_values(encoded.value)
            if context.cache_size is not None:
                key_values = key_values.as_memory()
        index = ops.indices(x.mesh, encoded.segment.shape[-1])
        # This mask reads only the segments, so the index can stand in for the positions.
        inputs = Tokens(encoded.segment, position=index, index=index)
        mask = Mask(context.tokens, inputs, causal=False)
        attended = self._attend(query, key_values, mask, context)
        return Output(self.project_output(attended, x.shape[-1]), FixedState(key_values.tensors))
