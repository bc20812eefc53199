"""The steps of a model that decodes many texts side by side, with a cache in pages.

One reads tokens, and leaves their hidden states on the devices. Another chooses the next token
after some of those, so that logits are computed only where they are wanted.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.layout import Placement
from mtf_lib.core.rows import gather_rows
from mtf_lib.core.step import Step, StepGraph, building
from mtf_lib.decoding.row_choice import row_choices
from mtf_lib.decoding.rules import GenerationShape, TokenRules, prompt_inputs
from mtf_lib.interfaces.decoder import PagedDecoder
from mtf_lib.interfaces.frozen import FrozenModel, FrozenRun
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.layers.attention.paged import CacheShape, PagedCache
from mtf_lib.layers.context import CannotPage, Context, EncoderOutput
from mtf_lib.layers.guess_heads import GuessHeads
from mtf_lib.layers.logits import LazyLogits

HIDDEN = "hidden"


@dataclass(frozen=True)
class PagedSteps:
    """Builds those steps. Their `batch` counts the lanes, and sizes are those of one lane.

    Attributes:
        most_tokens: The size of the largest step that reads.
        frozen: The run that `model` is from, if its weights stand beside another model's.
        around_building: Gives a context in which each step is built.
    """

    model: TokenModel
    placement: Placement
    cache: CacheShape
    most_tokens: int
    rules: TokenRules
    frozen: FrozenRun | None = None
    around_building: Callable[[], AbstractContextManager[object]] = nullcontext

    @contextmanager
    def _building(self) -> Iterator[tuple[StepGraph, PagedDecoder]]:
        """An empty graph, and a decoder for it."""
        with self.around_building():
            decoder: Any = self.model.make_decoder()
        if not isinstance(decoder, PagedDecoder):
            raise CannotPage("Its decoder keeps no cache in pages.")
        placement = self.placement.without("length")
        with (
            self.around_building(),
            building(placement, self.model.weight_settings) as graph,
            FrozenModel(self.frozen, graph) if self.frozen else nullcontext(),
        ):
            yield graph, decoder

    def _finished(self, graph: StepGraph, name: str, *results: Any) -> Step:
        """The step of `graph`, with its outputs and any updates. Its name must give its size."""
        step = graph.finish(name, *results)
        return (
            step
            if self.frozen
            else step.made_from(self.model, self.cache, self.most_tokens, self.rules)
        )

    def _read(
        self,
        graph: StepGraph,
        decoder: PagedDecoder,
        cache: PagedCache,
        encoded: EncoderOutput | None = None,
    ) -> mtf.Tensor:
        """The hidden states of the input `ids`, [batch, _tokens, d_model]."""
        ids = graph.input("ids", cache.tokens.position.shape.dims)
        context = Context(
            cache.tokens, cache.memory, cache_size=self.cache.length, encoded=encoded, paged=cache
        )
        return decoder.read(ids, context)

    def reading(self, size: int) -> Step:
        """The step that adds `size` tokens to the cache. It keeps their states as HIDDEN."""
        with self._building() as (graph, decoder):
            cache = PagedCache(graph, self.cache, size)
            hidden = self._read(graph, decoder, cache)
            hidden = mtf.pad(hidden, [0, self.most_tokens - size], "_tokens")
            return self._finished(graph, f"{size}-token", {}, {HIDDEN: hidden, **cache.new_pages})

    def encoding(self, length: int) -> Step:
        """The step that fills cross-attention's pages for one of `prompts` in each lane."""
        with self._building() as (graph, decoder):
            shape = GenerationShape(self.placement.ways("batch"), length, 1)
            prompts = prompt_inputs(graph, shape, self.rules)
            cache = PagedCache(graph, self.cache, 1)
            cache.encodes(prompts.tokens)
            # Each layer projects its keys and values on the way. The rest is never computed.
            self._read(graph, decoder, cache, decoder.encode(prompts))
            return self._finished(graph, f"{length}-token encoding", {}, cache.new_source_pages)

    @staticmethod
    def _picked(graph: StepGraph, decoder: PagedDecoder, like: mtf.Tensor, size: int) -> LazyLogits:
        """The logits after the `size` tokens that the input `picks` names, of those last read."""
        hidden = graph.input(HIDDEN, like.shape.dims, like.dtype)
        batch, tokens, _ = hidden.shape
        picks = graph.input("picks", [batch, mtf.Dimension("_picks", size)])
        return decoder.logits(gather_rows(hidden, tokens, picks))

    def choosing(self, hidden: mtf.Tensor, size: int) -> Step:
        """The step that gives `row_choices` for `size` picks. `hidden` is a reading step's."""
        with self._building() as (graph, decoder):
            logits = self._picked(graph, decoder, hidden, size).value
            outputs = row_choices(graph, logits, self.rules, self.model.vocab_size)
            return self._finished(graph, f"{size}-token choosing", outputs)

    def guessing(self, hidden: mtf.Tensor, size: int, heads: GuessHeads) -> Step:
        """The step that gives the heads' `guesses` for `size` picks: [batch, _picks, _guesses]."""
        with self._building() as (graph, decoder):
            logits = self._picked(graph, decoder, hidden, size)
            states = mtf.stack(heads(logits.hidden), "_guesses", axis=2)
            guesses = ops.argmax(replace(logits, hidden=states).value, self.rules.usable)
            return graph.finish(f"{size}-token guessing", {"guesses": mtf.cast(guesses, tf.int32)})
