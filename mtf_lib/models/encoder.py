"""An encoder-only Transformer, which labels its input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import scope
from mtf_lib.data.examples.labels import LabelExamples
from mtf_lib.interfaces.decoder import ParallelDecoder, Prompts
from mtf_lib.layers.context import Context, Report, as_memory
from mtf_lib.layers.linear import linear
from mtf_lib.layers.logits import LazyLogits
from mtf_lib.models.transformer import CheckedStack, Transformer
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import OneOf

MAX_CLASSES = 2**16 - 1


def _mean_over_example(hidden: mtf.Tensor, context: Context) -> mtf.Tensor:
    """At each token, the mean of the hidden states of all its example's tokens.

    A row packs several examples, and `context` says which one each token belongs to.
    """
    tokens = context.tokens
    same_example = mtf.to_float(mtf.equal(tokens.segment, context.memory.segment))
    shares = same_example / mtf.reduce_sum(same_example, output_shape=tokens.segment.shape)
    return mtf.einsum([mtf.cast(shares, hidden.dtype), as_memory(hidden)], hidden.shape)


@dataclass(frozen=True, kw_only=True)
class Encoder(Transformer):
    """A classifier of texts, words or tokens, in which every token sees its whole example.

    Attributes:
        label_each: With 'sequence' a pair's target is one of `classes`, predicted from the mean of
            the hidden states. With 'word' it has one for each word of the input, parted by spaces
            and predicted at the word's first token. With 'token' it is a text of as many tokens as
            the input, and there are no `classes`.
    """

    encoder: CheckedStack
    label_each: Annotated[str, OneOf("sequence", "word", "token")] = "sequence"
    classes: Sequence[str | int] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label_each == "token":
            if self.classes:
                raise UserError(
                    "With Encoder.label_each = 'token', the classes are the vocabulary. Set "
                    "Encoder.classes = []."
                )
        elif not isinstance(self.classes, list | tuple) or not (
            1 < len(set(map(str, self.classes))) == len(self.classes)
        ):
            raise UserError(
                "Encoder.classes takes two or more different names, such as ['no', 'yes'], "
                f"not {self.classes!r}."
            )
        check_count("The number of Encoder.classes", len(self.classes), 0, MAX_CLASSES)
        if self.classes and self.loss_chunks not in (None, 1):
            raise UserError("Encoder.loss_chunks is only for label_each = 'token'.")

    @property
    def example_format(self) -> LabelExamples:
        """It reads pairs of a text and its labels: one for the text, each word or each token."""
        return LabelExamples(tuple(map(str, self.classes)), self.label_each)

    @property
    def depends_on_padding(self) -> bool:
        """Whether a result depends on how far its input is padded, as some layers' results do.

        If so, as when an expert's capacity follows the row's length, inputs are padded to
        `max_length`.
        """
        return self.encoder.depends_on_padding

    def target_logits(self, batch: Batch, random: RandomStream | None) -> tuple[LazyLogits, Report]:
        """The logits of the classes at each token of packed rows, and what the layers report.

        For a whole sequence's label, each token has those of its example's mean hidden state.
        """
        context = Context.of_rows(batch["segment"], batch["position"], random, causal=False)
        x = self.embed(batch["inputs"])
        with scope("encoder"):
            output = self.encoder(self.add_positions(x, batch["position"]), context)
        hidden = output.value
        if self.label_each == "token":
            return self.output_layer(hidden), output.report
        if self.label_each == "sequence":
            hidden = _mean_over_example(hidden, context)
        labels = mtf.Dimension("labels", len(self.classes))
        logits = linear(hidden, "labels", [hidden.shape[-1]], [labels], use_bias=True)
        return LazyLogits(logits, labels.size, cap=self.logit_cap), output.report

    def make_decoder(self) -> ParallelDecoder:
        """A decoder that gives the likeliest class at every token in one pass."""
        return _Labeller(self)


class _Labeller(ParallelDecoder):
    """Gives an encoder's likeliest class at each token."""

    def __init__(self, model: Encoder) -> None:
        self._model = model

    def decode(self, prompts: Prompts) -> mtf.Tensor:
        """The number of the likeliest class at each token of the prompts, [batch, length]."""
        tokens = prompts.tokens
        batch = {"inputs": prompts.ids, "segment": tokens.segment, "position": tokens.position}
        logits, _ = self._model.target_logits(batch, None)
        (labels,) = logits.map(lambda chunk: [ops.argmax(chunk, logits.classes)])
        return labels
