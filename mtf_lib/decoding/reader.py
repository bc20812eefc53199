"""Running a model one token at a time: one pass over the prompts, and then cached steps.

Prompts are padded on the left, so every row writes to the same place in the cache.
"""

from collections.abc import Sequence

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.kernels import call_kernel
from mtf_lib.core.rows import gather_rows
from mtf_lib.core.step import StepGraph
from mtf_lib.decoding.rules import GenerationShape
from mtf_lib.layers.context import Context, FixedState, GrowingState, Tokens
from mtf_lib.layers.stack import Cache
from mtf_lib.models.encoder_decoder import EncoderDecoder
from mtf_lib.models.language_model import LanguageModel, PrefixLanguageModel
from mtf_lib.models.text_model import TextModel

Generative = LanguageModel | EncoderDecoder | TextModel


def prompt_inputs(graph: StepGraph, shape: GenerationShape) -> tuple[mtf.Tensor, mtf.Tensor]:
    """`prompts`, and how much `padding` each has."""
    batch, length = mtf.Dimension("batch", shape.rows), mtf.Dimension("length", shape.prompt_length)
    return graph.input("prompts", [batch, length]), graph.input("padding", [batch])


def padded_tokens(index: mtf.Tensor, padding: mtf.Tensor, prefix: int | None = None) -> Tokens:
    position = mtf.sub(index, padding, padding.shape + index.shape)
    segment = mtf.cast(mtf.greater_equal(position, 0), tf.int32)
    seen_by_all = None if prefix is None else segment * mtf.cast(mtf.less(index, prefix), tf.int32)
    return Tokens(segment, mtf.maximum(position, 0), index, seen_by_all)


def _changing(cache: Cache) -> list[mtf.Tensor]:
    return [x for state in cache if not isinstance(state, FixedState) for x in state]


def inherited(cache: tf.Tensor, parent: tf.Tensor, last: tf.Tensor, first: int) -> tf.Tensor:
    """A row's beams differ only in the slots from `first` to `last`, so a kernel moves no other."""
    return tf.gather(cache, parent, batch_dims=1)


class Reader:
    """Has read the prompts, and takes up to `new_tokens` more.

    Attributes:
        first_logits: Those of the first new token.
        first_state: What the first `step` needs.
    """

    def __init__(
        self,
        model: Generative,
        prompts: mtf.Tensor,
        padding: mtf.Tensor,
        new_tokens: int,
        start_id: int,
    ) -> None:
        mesh, self._model, self._encoded = prompts.mesh, model, None
        if isinstance(model, EncoderDecoder):
            source = padded_tokens(ops.indices(mesh, prompts.shape[-1]), padding)
            self._encoded, _ = model.encode(prompts, source.segment, source.position)
            padding = mtf.zeros_like(padding)
            prompts = mtf.broadcast(padding + start_id, padding.shape + mtf.Dimension("length", 1))
        length = prompts.shape[-1]
        self._padding, self._last = padding, length.size - 1
        self._size = self._last + new_tokens
        prefix = self._last if isinstance(model, PrefixLanguageModel) else None
        memory_length = mtf.Dimension("memory_length", self._size)
        self._memory = padded_tokens(ops.indices(mesh, memory_length), padding, prefix)

        tokens = padded_tokens(ops.indices(mesh, length), padding, prefix)
        context = Context.of_rows(
            tokens.segment,
            tokens.position,
            None,
            self._size,
            prefix=tokens.prefix,
            encoded=self._encoded,
        )
        found = model.features(prompts, context)
        self._cache = found.cache
        self.first_logits = model.logits(ops.last(found.value, length))
        self.first_state = _changing(found.cache)

    def step(
        self, token: mtf.Tensor, turn: mtf.Tensor, state: Sequence[mtf.Tensor]
    ) -> tuple[mtf.Tensor, list[mtf.Tensor]]:
        """Reads each row's new token number `turn`, from 1. Gives the next logits and state."""
        rest = iter(state)
        cache = tuple(
            first if isinstance(first, FixedState) else tuple(next(rest) for _ in first)
            for first in self._cache
        )
        tokens = padded_tokens(turn + self._last, self._padding)
        context = Context(tokens, self._memory, cache_size=self._size, encoded=self._encoded)
        found = self._model.features(token, context, cache)
        return self._model.logits(found.value), _changing(found.cache)

    def of_parents(
        self, parent: mtf.Tensor, turn: mtf.Tensor, state: Sequence[mtf.Tensor]
    ) -> list[mtf.Tensor]:
        """Gives each beam the state that its parent has after the step of that `turn`."""

        def local(*parts: tf.Tensor) -> tf.Tensor:
            spec = tf.TensorSpec.from_tensor(parts[0])
            return call_kernel(inherited, parts, spec, first=self._last + 1)

        kinds = [type(x) for x in self._cache if not isinstance(x, FixedState) for _ in x]
        return [
            ops.on_slices(local, [x, parent, turn + self._last], x.shape, x.dtype, name="inherit")
            if kind is GrowingState
            else gather_rows(x, parent.shape[1], parent)
            for kind, x in zip(kinds, state, strict=True)
        ]
