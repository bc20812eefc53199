"""An encoder-only Transformer, which labels its input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import scope
from mtf_lib.data.examples.labels import LabelExamples, StartedLabelExamples
from mtf_lib.interfaces.decoder import ParallelDecoder
from mtf_lib.interfaces.objective import Objective
from mtf_lib.layers.context import Context, Report, as_memory
from mtf_lib.layers.linear import linear
from mtf_lib.layers.logits import LazyLogits
from mtf_lib.models.labeller import Labeller
from mtf_lib.models.transformer import CheckedStack, Transformer
from mtf_lib.objectives.classification import Classification
from mtf_lib.objectives.likelihood import Likelihood
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import OneOf, Rate

MAX_CLASSES = 2**16 - 1


def _pooled(hidden: mtf.Tensor, context: Context, pooling: str) -> mtf.Tensor:
    """At each token, the 'mean' of its example's hidden states, or that of its 'first' token.

    A row packs several examples, and `context` says which one each token belongs to.
    """
    tokens = context.tokens
    is_pooled = mtf.equal(tokens.segment, context.memory.segment)
    if pooling == "first":
        is_pooled = mtf.logical_and(is_pooled, mtf.equal(context.memory.position, 0))
    weights = mtf.to_float(is_pooled)
    count = mtf.maximum(mtf.reduce_sum(weights, output_shape=tokens.segment.shape), 1.0)
    return mtf.einsum([mtf.cast(weights / count, hidden.dtype), as_memory(hidden)], hidden.shape)


@dataclass(frozen=True, kw_only=True)
class Encoder(Transformer):
    """A classifier of texts, words or tokens, in which every token sees its whole example.

    Attributes:
        label_each: With 'sequence' a pair's target is one of `classes`, predicted from the mean of
            the hidden states. With 'word' it has one for each word of the input, parted by spaces
            and predicted at the word's first token. With 'token' it is a text of as many tokens as
            the input, and there are no `classes`.
        adds_start: A start token stands before each input, such as BERT's [CLS].
        pooling: With 'first', a sequence's class comes from its first token's hidden state, by way
            of a dense layer and tanh, as in BERT.
        head_dropout_rate: Applies just before the last linear map.
    """

    encoder: CheckedStack
    label_each: Annotated[str, OneOf("sequence", "word", "token")] = "sequence"
    classes: Sequence[str | int] = ()
    adds_start: bool = False
    pooling: Annotated[str, OneOf("mean", "first")] = "mean"
    head_dropout_rate: Rate = 0.0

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
        examples = StartedLabelExamples if self.adds_start else LabelExamples
        return examples(tuple(map(str, self.classes)), self.label_each)

    def default_objective(self) -> Objective:
        """It minimizes the labels' cross-entropy. With named classes, evaluation also gives F1."""
        return Classification() if self.classes else Likelihood()

    @property
    def depends_on_padding(self) -> bool:
        """Whether a result depends on how far its input is padded, as some layers' results do.

        If so, as when an expert's capacity follows the row's length, inputs are padded to
        `max_length`.
        """
        return self.encoder.depends_on_padding

    def target_logits(self, batch: Batch, random: RandomStream | None) -> tuple[LazyLogits, Report]:
        """The logits of the classes at each token of packed rows, and what the layers report.

        For a whole sequence's label, each token has those of its example's pooled hidden state.
        """
        context = Context.of_rows(batch["segment"], batch["position"], random, causal=False)
        x = self.embed(batch["inputs"])
        with scope("encoder"):
            output = self.encoder(self.add_positions(x, batch["position"]), context)
        hidden = output.value
        if self.label_each == "token":
            return self.output_layer(hidden), output.report
        with hidden.graph.declaring(is_head=True):
            logits = self._head(hidden, context)
        return LazyLogits(logits, len(self.classes), cap=self.logit_cap), output.report

    def _head(self, hidden: mtf.Tensor, context: Context) -> mtf.Tensor:
        """Maps the encoder's result, [batch, length, d_model], to [batch, length, labels]."""
        if self.label_each == "sequence":
            hidden = _pooled(hidden, context, self.pooling)
            if self.pooling == "first":
                features = mtf.Dimension("_features", self.d_model)
                hidden = mtf.tanh(
                    linear(hidden, "pooler", [self._d_model], [features], use_bias=True)
                )
        with scope("head"):
            hidden = context.dropout(hidden, self.head_dropout_rate)
        labels = mtf.Dimension("labels", len(self.classes))
        with hidden.graph.declaring(gives_logits=True):
            return linear(hidden, "labels", [hidden.shape[-1]], [labels], use_bias=True)

    def make_decoder(self) -> ParallelDecoder:
        """A decoder that gives the likeliest class at every token in one pass."""
        return Labeller(self)
