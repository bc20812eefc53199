"""Decoding with a stack whose layers each keep a cache, such as attention's keys and values.

Prompts are padded on the left, so every row writes to the same place in a cache.
"""

from collections.abc import Callable
from dataclasses import replace

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.kernels import call_kernel
from mtf_lib.core.rows import gather_rows
from mtf_lib.interfaces.decoder import Decoder, PagedDecoder, Prompts, left_padded
from mtf_lib.layers.context import (
    CannotPage,
    Context,
    EncoderOutput,
    FixedState,
    GrowingState,
    State,
    Tokens,
)
from mtf_lib.layers.logits import LazyLogits
from mtf_lib.layers.stack import Cache, StackOutput


def changing_tensors(cache: Cache) -> State:
    """The tensors of a stack's cache that a decoding step changes, in one flat tuple.

    They are what the decoding loop carries. Fixed states, such as an encoder's keys and values, are
    left out.
    """
    return tuple(x for state in cache if not isinstance(state, FixedState) for x in state)


def with_tensors(cache: Cache, tensors: State) -> Cache:
    """A cache like this one, with `tensors` in the place of its `changing_tensors`.

    It rebuilds the layers' cache from the flat tuple that the decoding loop carries, and keeps the
    states that no step changes.
    """
    rest = iter(tensors)
    return tuple(
        state if isinstance(state, FixedState) else tuple(next(rest) for _ in state)
        for state in cache
    )


def inherited(cache: tf.Tensor, parent: tf.Tensor, last: tf.Tensor, first: int) -> tf.Tensor:
    """In beam search, gives each beam of `cache`, [batch, beams, ...], its `parent` beam's entries.

    This plain form ignores `first` and `last`. They are for the fast kernel that may replace it,
    which copies only the positions between them, since a row's beams agree elsewhere.
    """
    return tf.gather(cache, parent, batch_dims=1)


class CachedDecoder(Decoder):
    """Decodes with a model's own forward pass.

    Args:
        hidden_states: From ids, their context and the cache, to the output of the decoder stack.
        output_layer: From that to logits.
        prompt_is_prefix: All the prompt's tokens but its last see each other.
    """

    def __init__(
        self,
        hidden_states: Callable[[mtf.Tensor, Context, Cache], StackOutput],
        output_layer: Callable[[mtf.Tensor], LazyLogits],
        prompt_is_prefix: bool = False,
    ) -> None:
        """Takes the two halves of a forward pass: ids to hidden states, and those to logits.

        With `prompt_is_prefix`, all the prompt's tokens but its last see each other.
        """
        self._hidden_states = hidden_states
        self._output_layer = output_layer
        self._prompt_is_prefix = prompt_is_prefix
        # What cross-attention reads, if anything.
        self.encoded: EncoderOutput | None = None

    def _mark_prefix(self, tokens: Tokens) -> Tokens:
        """For a prefix language model, marks the prompt's tokens but its last as visible to all.

        Attention is then bidirectional among them. For other models, `tokens` are returned as they
        are.
        """
        if not self._prompt_is_prefix:
            return tokens
        before_last = mtf.to_int32(mtf.less(tokens.index, self._last_index))
        return replace(tokens, prefix=tokens.segment * before_last)

    def prefill(self, prompts: Prompts) -> tuple[mtf.Tensor, State]:
        """Runs the prompts through the stack, which gives caches with room for the new tokens.

        It returns the logits of the first new token, and the caches' tensors as the decoding state.
        """
        length = prompts.ids.shape[-1]
        self._padding = prompts.padding
        self._last_index = length.size - 1
        self._cache_size = self._last_index + prompts.max_new_tokens
        slots = ops.indices(prompts.ids.mesh, mtf.Dimension("memory_length", self._cache_size))
        self._memory = self._mark_prefix(left_padded(slots, self._padding))

        tokens = self._mark_prefix(prompts.tokens)
        context = Context.of_rows(
            tokens.segment,
            tokens.position,
            cache_size=self._cache_size,
            prefix=tokens.prefix,
            encoded=self.encoded,
        )
        hidden = self._hidden_states(prompts.ids, context, ())
        self._first_cache = hidden.cache
        logits = self._output_layer(ops.last(hidden.value, length)).value
        return logits, changing_tensors(hidden.cache)

    def step(
        self, token: mtf.Tensor, generated: mtf.Tensor, state: State
    ) -> tuple[mtf.Tensor, State]:
        """Runs one token of each row through the stack, whose layers add it to their caches.

        It returns the next token's logits and the new `state`, the caches' tensors. `generated`
        counts the new tokens so far, with `token`.
        """
        tokens = left_padded(generated + self._last_index, self._padding)
        context = Context(tokens, self._memory, cache_size=self._cache_size, encoded=self.encoded)
        hidden = self._hidden_states(token, context, with_tensors(self._first_cache, state))
        return self._output_layer(hidden.value).value, changing_tensors(hidden.cache)

    def reorder(self, state: State, parent: mtf.Tensor, generated: mtf.Tensor) -> State:
        """Gives each beam its parent's caches. Of keys and values, only the new ones are moved.

        In beam search, `parent` is the index of the beam that each one extends. `generated` counts
        the new tokens so far.
        """

        def move_new_slots(*parts: tf.Tensor) -> tf.Tensor:
            """Reorders a device's slice of a cache. `parts` are (cache, parent, last position)."""
            spec = tf.TensorSpec.from_tensor(parts[0])
            return call_kernel(inherited, parts, spec, first=self._last_index + 1)

        changing = [x for x in self._first_cache if not isinstance(x, FixedState)]
        is_growing = [isinstance(layer, GrowingState) for layer in changing for _ in layer]
        reordered = []
        for x, grows in zip(state, is_growing, strict=True):
            if grows:
                inputs = [x, parent, generated + self._last_index]
                x = ops.on_slices(move_new_slots, inputs, x.shape, x.dtype, name="inherit")
            else:
                x = gather_rows(x, parent.shape[1], parent)
            reordered.append(x)
        return tuple(reordered)


class PageableDecoder(CachedDecoder, PagedDecoder):
    """A `CachedDecoder` of causal prompts, whose forward pass can also keep its cache in pages."""

    def read(self, ids: mtf.Tensor, context: Context) -> mtf.Tensor:
        """Runs the tokens of many texts through the stack, whose cache is `context.paged`."""
        hidden = self._hidden_states(ids, context, ())
        if any(hidden.cache):
            raise CannotPage("It has a layer with a decoding state of its own.")
        return hidden.value

    def logits(self, hidden: mtf.Tensor) -> LazyLogits:
        """The model's output layer."""
        return self._output_layer(hidden)
