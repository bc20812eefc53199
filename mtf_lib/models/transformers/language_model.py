"""Decoder-only Transformers."""

from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import scope
from mtf_lib.data.examples.continuation import ContinuationExamples
from mtf_lib.data.examples.prefix import PrefixExamples
from mtf_lib.data.examples.text import TextExamples
from mtf_lib.data.features import UNSCORED
from mtf_lib.interfaces.decoder import Decoder
from mtf_lib.layers.context import Context, Report
from mtf_lib.layers.logits import LazyLogits
from mtf_lib.layers.stack import Cache, StackOutput
from mtf_lib.models.bases.cached_decoder import CachedDecoder, PageableDecoder
from mtf_lib.models.transformers.transformer import CheckedStack, Transformer


@dataclass(frozen=True, kw_only=True)
class LanguageModel(Transformer):
    """Predicts each token from those before it. A pair's target continues its input."""

    decoder: CheckedStack

    @property
    def example_format(self) -> TextExamples:
        """It reads documents, or pairs whose target continues the input as one text."""
        return ContinuationExamples()

    def hidden_states(self, ids: mtf.Tensor, context: Context, cache: Cache = ()) -> StackOutput:
        """Embeds the tokens, and takes them through the stack.

        `context` gives the tokens' positions and what they may attend to. `cache` is the layers'
        state from earlier decoding steps.
        """
        x = self.embed(ids)
        with scope("decoder"):
            x = self.add_positions(x, context.tokens.position)
            return self.decoder(x, context, cache)

    def target_logits(self, batch: Batch, random: RandomStream | None) -> tuple[LazyLogits, Report]:
        """The next token's logits at each place of packed rows, and what the layers report.

        A packed row holds several examples end to end. The report holds the layers' auxiliary
        losses and metrics. `random` is the source of dropout, and None outside training.
        """
        context = Context.of_rows(batch["segment"], batch["position"], random)
        hidden = self.hidden_states(batch["inputs"], context)
        return self.output_layer(hidden.value), hidden.report

    def make_decoder(self) -> Decoder:
        """A decoder that runs the same forward pass a token at a time, with a cache."""
        return PageableDecoder(self.hidden_states, self.output_layer)


@dataclass(frozen=True, kw_only=True)
class PrefixLanguageModel(LanguageModel):
    """A language model in which the tokens of a pair's input all see each other."""

    @property
    def example_format(self) -> TextExamples:
        """It reads pairs, with the input as a prefix in the same row as the target."""
        return PrefixExamples()

    def target_logits(self, batch: Batch, random: RandomStream | None) -> tuple[LazyLogits, Report]:
        """The next token's logits at each place of packed rows, and what the layers report.

        The tokens with no target to score are a pair's input, and all see each other.
        """
        is_input = mtf.to_int32(mtf.equal(batch["targets"], UNSCORED))
        context = Context.of_rows(batch["segment"], batch["position"], random, prefix=is_input)
        hidden = self.hidden_states(batch["inputs"], context)
        return self.output_layer(hidden.value), hidden.report

    def make_decoder(self) -> Decoder:
        """A decoder with a cache, in which the prompt's tokens see each other as in training."""
        return CachedDecoder(self.hidden_states, self.output_layer, prompt_is_prefix=True)
