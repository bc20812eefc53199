"""The Transformer with two stacks, of which T5 is one."""

from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import scope
from mtf_lib.data.examples.seq2seq import Seq2SeqExamples
from mtf_lib.data.examples.text import TextExamples
from mtf_lib.interfaces.decoder import Decoder, Prompts
from mtf_lib.layers.context import Context, EncoderOutput, Report, State
from mtf_lib.layers.logits import LazyLogits
from mtf_lib.layers.stack import Cache, StackOutput
from mtf_lib.models.bases.cached_decoder import PageableDecoder
from mtf_lib.models.transformers.transformer import CheckedStack, Transformer


@dataclass(frozen=True, kw_only=True)
class EncoderDecoder(Transformer):
    """Predicts each token of a target from those before it, and from the whole input.

    Attributes:
        share_embedding: Inputs use the targets' token embedding.
    """

    decoder: CheckedStack
    encoder: CheckedStack
    share_embedding: bool = True

    @property
    def example_format(self) -> TextExamples:
        """It reads pairs: the input goes to the encoder, and the target to the decoder."""
        return Seq2SeqExamples()

    def encode(
        self,
        ids: mtf.Tensor,
        segment: mtf.Tensor,
        position: mtf.Tensor,
        random: RandomStream | None = None,
    ) -> tuple[EncoderOutput, Report]:
        """Takes the input through the encoder, in which every token sees its whole example.

        `segment` numbers the examples packed in a row, with 0 for padding, and `position` counts
        within each. It returns what cross-attention reads, and the layers' auxiliary losses and
        metrics.
        """
        context = Context.of_rows(segment, position, random, causal=False)
        x = self.embed(ids, "embedding" if self.share_embedding else "encoder/embedding")
        with scope("encoder"):
            hidden = self.encoder(self.add_positions(x, position), context)
        return EncoderOutput(hidden.value, context.memory.segment), hidden.report

    def hidden_states(self, ids: mtf.Tensor, context: Context, cache: Cache = ()) -> StackOutput:
        """Takes the target so far through the decoder, which reads `context.encoded`.

        `context` gives the tokens' positions and what they may attend to. `cache` is the layers'
        state from earlier decoding steps.
        """
        x = self.embed(ids)
        with scope("decoder"):
            x = self.add_positions(x, context.tokens.position)
            return self.decoder(x, context, cache)

    def target_logits(self, batch: Batch, random: RandomStream | None) -> tuple[LazyLogits, Report]:
        """Encodes the sources, and gives each target token's logits and both stacks' report.

        The report holds the layers' auxiliary losses and metrics. `random` is the source of
        dropout, and None outside training.
        """
        encoded, encoder_report = self.encode(
            batch["source"], batch["source_segment"], batch["source_position"], random
        )
        context = Context.of_rows(batch["segment"], batch["position"], random, encoded=encoded)
        hidden = self.hidden_states(batch["inputs"], context)
        return self.output_layer(hidden.value), encoder_report | hidden.report

    def make_decoder(self) -> Decoder:
        """A decoder that encodes the prompts once, and then generates with a cache."""
        return _Seq2SeqDecoder(self)


class _Seq2SeqDecoder(PageableDecoder):
    """The prompts go to the encoder, and the decoder begins with just the start token."""

    def __init__(self, model: EncoderDecoder) -> None:
        super().__init__(model.hidden_states, model.output_layer)
        self._model = model

    def encode(self, prompts: Prompts) -> EncoderOutput:
        """The encoder's result for the prompts."""
        tokens = prompts.tokens
        encoded, _ = self._model.encode(prompts.ids, tokens.segment, tokens.position)
        return encoded

    def prefill(self, prompts: Prompts) -> tuple[mtf.Tensor, State]:
        """Encodes the prompts, and runs the start token through the decoder."""
        self.encoded = self.encode(prompts)
        return super().prefill(prompts.start_only())
