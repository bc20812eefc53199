"""The base of the models that write a whole output at once, over the places of their input."""

from abc import abstractmethod
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream
from mtf_lib.core.rows import take_along
from mtf_lib.data.examples.aligned import AlignedExamples
from mtf_lib.data.examples.text import TextExamples
from mtf_lib.interfaces.decoder import ParallelDecoder, Prompts
from mtf_lib.layers.context import Report
from mtf_lib.layers.logits import LazyLogits
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.models.bases.row_model import RowModel


@dataclass(frozen=True, kw_only=True)
class AlignedModel(RowModel):
    """The base of a model whose target is no longer than its input. Write `transform`.

    A row holds one text, which begins at its start.
    """

    @abstractmethod
    def transform(self, ids: mtf.Tensor, forward: Pass) -> mtf.Tensor:
        """From the inputs, [batch, length], to the hidden state of the target at each place."""

    @property
    def example_format(self) -> TextExamples:
        """It reads pairs, one to a row."""
        return AlignedExamples()

    def target_logits(self, batch: Batch, random: RandomStream | None) -> tuple[LazyLogits, Report]:
        """Each target token's logits, and the losses and metrics that the layers report."""
        forward = Pass.over(batch["segment"], random)
        hidden = self.transform(batch["inputs"], forward)
        return self._output_layer(hidden), forward.report

    def make_decoder(self) -> ParallelDecoder:
        """A decoder that gives the likeliest token at every place in one pass."""
        return _AlignedDecoder(self)


class _AlignedDecoder(ParallelDecoder):
    """Runs a model on the prompts as it was trained, with each at the start of its row."""

    def __init__(self, model: AlignedModel) -> None:
        self._model = model

    def decode(self, prompts: Prompts) -> mtf.Tensor:
        """The likeliest token at each place, padded on the left as the prompts are."""
        ids, segment = prompts.moved_to_start()
        logits, _ = self._model.target_logits({"inputs": ids, "segment": segment}, None)
        (tokens,) = logits.map(lambda chunk: [ops.argmax(chunk, logits.classes)])
        return take_along(tokens, "length", prompts.tokens.position)
