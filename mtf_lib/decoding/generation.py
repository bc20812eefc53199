"""Generation on the devices: one pass over the prompts, then a loop with cached keys and values.

Prompts are padded on the left, so every row writes to the same place in the cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from mtf_lib.core import ops
from mtf_lib.core.compat import mtf, tf
from mtf_lib.core.layout import Placement
from mtf_lib.core.random import RandomStream
from mtf_lib.core.step import Step, building
from mtf_lib.decoding.choice import Sampling
from mtf_lib.layers.context import Context, Tokens
from mtf_lib.layers.stack import Cache
from mtf_lib.models.language_model import LanguageModel


@dataclass(frozen=True)
class GenerationShape:
    rows: int
    prompt_length: int
    new_tokens: int


class Decoder:
    """Reads left-padded prompts, and then one more token of each row at a time."""

    def __init__(self, model: LanguageModel, padding: mtf.Tensor, cache_size: int) -> None:
        self._model, self._padding, self._cache_size = model, padding, cache_size
        self._memory = self._at(
            ops.indices(padding.mesh, mtf.Dimension("memory_length", cache_size))
        )

    def _at(self, index: mtf.Tensor) -> Tokens:
        position = mtf.sub(index, self._padding, self._padding.shape + index.shape)
        segment = mtf.cast(mtf.greater_equal(position, 0), tf.int32)
        return Tokens(segment, mtf.maximum(position, 0), index)

    def read_prompts(self, prompts: mtf.Tensor) -> tuple[mtf.Tensor, Cache]:
        """The features of each row's last token."""
        length = prompts.shape[-1]
        tokens = self._at(ops.indices(prompts.mesh, length))
        context = Context.of_rows(tokens.segment, tokens.position, cache_size=self._cache_size)
        features = self._model.features(prompts, context)
        last = ops.select(mtf.equal(tokens.index, length.size - 1), features.value, 0)
        return mtf.reduce_sum(last, reduced_dim=length), features.cache

    def read_token(
        self, token: mtf.Tensor, index: mtf.Tensor, cache: Cache
    ) -> tuple[mtf.Tensor, Cache]:
        context = Context(self._at(index), self._memory, cache_size=self._cache_size)
        features = self._model.features(token, context, cache)
        return features.value, features.cache


def generation_step(
    model: LanguageModel,
    placement: Placement,
    shape: GenerationShape,
    sampling: Sampling,
    eos_id: int,
    banned: Sequence[int] = (),
) -> Step:
    """A step that continues each row until it gives `eos_id` or has used its budget.

    Inputs, for each row: `prompts`; its `padding`; its `budget` of new tokens; and, as the key
    of its random numbers beside `seed`, its `example` number and how many tokens it has
    `generated` before. Outputs: `tokens`, and the `count` of them, the end of sequence included.
    """
    with building(placement) as graph:
        mesh, batch = graph.mesh, mtf.Dimension("batch", shape.rows)
        prompts = graph.input("prompts", [batch, mtf.Dimension("length", shape.prompt_length)])
        padding, budget, example, generated = (
            graph.input(name, [batch]) for name in ("padding", "budget", "example", "generated")
        )
        seed = graph.input("seed")
        decoder = Decoder(model, padding, shape.prompt_length + shape.new_tokens)
        features, first_cache = decoder.read_prompts(prompts)

        def emit(
            features: mtf.Tensor,
            turn: mtf.Tensor,
            live: mtf.Tensor,
            count: mtf.Tensor,
            tokens: mtf.Tensor,
        ) -> tuple[mtf.Tensor, list[mtf.Tensor]]:
            random = RandomStream(seed, example, generated + turn)
            token = sampling.choose(model.logits(features), model.vocab_size, banned, random)
            token = ops.select(live, token, 0)
            count += mtf.cast(live, tf.int32)
            goes_on = mtf.logical_and(mtf.not_equal(token, eos_id), mtf.less(count, budget))
            live = mtf.logical_and(live, goes_on)
            return mtf.reduce_any(live), [
                token,
                turn + 1,
                live,
                count,
                ops.write(tokens, token, turn),
            ]

        def body(state: list[mtf.Tensor]) -> tuple[mtf.Tensor, list[mtf.Tensor]]:
            token, turn, live, count, tokens, *flat = state
            cache = tuple(tuple(flat.pop(0) for _ in layer) for layer in first_cache)
            features, cache = decoder.read_token(token, turn + (shape.prompt_length - 1), cache)
            go_on, state = emit(features, turn, live, count, tokens)
            return go_on, state + [x for layer in cache for x in layer]

        zero = mtf.constant(mesh, 0, dtype=tf.int32)
        blank = mtf.broadcast(zero, [batch, mtf.Dimension("_new_tokens", shape.new_tokens)])
        go_on, state = emit(features, zero, mtf.greater(budget, 0), mtf.zeros_like(budget), blank)
        state += [x for layer in first_cache for x in layer]
        _, _, _, count, tokens, *_ = ops.loop(body, go_on, state)
        return graph.finish("sampling", {"tokens": tokens, "count": count})
