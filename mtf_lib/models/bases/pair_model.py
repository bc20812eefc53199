"""The base of the models that read one text, and write another a token at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream
from mtf_lib.data.examples.edits import EditExamples
from mtf_lib.data.examples.lone_pairs import LineExamples, LonePairExamples
from mtf_lib.data.examples.text import TextExamples
from mtf_lib.interfaces.decoder import Decoder, Prompts
from mtf_lib.layers.context import Context, EncoderOutput, Report, State
from mtf_lib.layers.logits import LazyLogits
from mtf_lib.layers.stack import Cache, StackOutput
from mtf_lib.layers.tokens import as_memory
from mtf_lib.models.bases.cached_decoder import CachedDecoder
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.models.bases.row_model import RowModel
from mtf_lib.system.checks import check_choice, check_part
from mtf_lib.system.errors import UserError

_FORMS = {"plain": LonePairExamples, "lines": LineExamples, "edits": EditExamples}


@dataclass(frozen=True)
class Encoded:
    """What an encoder hands to its decoder.

    Attributes:
        value: [batch, length, features]. `CrossAttention` reads it.
        visible: [batch, length]: true where that may be read.
        state: Anything more, such as a recurrent encoder's last state.
    """

    value: mtf.Tensor
    visible: mtf.Tensor
    state: Any = ()


def for_attention(encoded: Encoded) -> EncoderOutput:
    """What cross-attention reads of an encoder's result."""
    check_part("What `encode` returns", encoded, Encoded)
    return EncoderOutput(encoded.value, as_memory(mtf.to_int32(encoded.visible)))


@dataclass(frozen=True, kw_only=True)
class PairModel(RowModel):
    """The base of an encoder-decoder of your own. Write `encode` and `decode`.

    A row holds one text, which begins at its start.

    Attributes:
        pair_form: With 'lines', each line of an input ends in an end of sequence. With 'edits', a
            target is the edits that make it of its input.
    """

    pair_form: ClassVar[str] = "plain"

    def encode(self, ids: mtf.Tensor, forward: Pass) -> Encoded:
        """Reads the inputs, [batch, length]."""
        raise self._writes_no_text()

    def decode(self, ids: mtf.Tensor, encoded: Encoded, forward: Pass) -> mtf.Tensor:
        """From the target so far to the next token's hidden state, or its logits along `vocab`.

        While it generates, `ids` has no `length`, and under beam search has a dimension of beams.
        """
        raise self._writes_no_text()

    def _writes_no_text(self) -> UserError:
        return UserError(
            f"This {type(self).__name__} has no `encode` and `decode`, so it writes no text."
        )

    @property
    def example_format(self) -> TextExamples:
        """It reads pairs, one to a row."""
        check_choice(f"{type(self).__name__}.pair_form", self.pair_form, _FORMS)
        return _FORMS[self.pair_form]()

    def target_logits(self, batch: Batch, random: RandomStream | None) -> tuple[LazyLogits, Report]:
        """Each target token's logits, and the losses and metrics that the layers report."""
        reading = Pass.over(batch["source_segment"], random)
        encoded = self.encode(batch["source"], reading)
        writing = Pass.over(batch["segment"], random, causal=True, encoded=for_attention(encoded))
        hidden = self.decode(batch["inputs"], encoded, writing)
        return self._output_layer(hidden), reading.report | writing.report

    def make_decoder(self) -> Decoder:
        """A decoder that encodes the prompts once, and then calls `decode` for each token."""
        return _PairDecoder(self, self._output_layer)


class _PairDecoder(CachedDecoder):
    """Its state is that of the layers which the model's `decode` applies."""

    def __init__(self, model: PairModel, output_layer: Callable[[mtf.Tensor], LazyLogits]) -> None:
        super().__init__(self._decode, output_layer)
        self._model = model

    def _decode(self, ids: mtf.Tensor, context: Context, cache: Cache) -> StackOutput:
        forward = Pass(replace(context, encoded=for_attention(self._source)), cache)
        hidden = self._model.decode(ids, self._source, forward)
        return StackOutput(hidden, forward.collected.cache, Report())

    def prefill(self, prompts: Prompts) -> tuple[mtf.Tensor, State]:
        """Encodes the prompts, and runs the start token through the decoder."""
        ids, segment = prompts.moved_to_start()
        self._source = self._model.encode(ids, Pass.over(segment))
        return super().prefill(prompts.start_only())
