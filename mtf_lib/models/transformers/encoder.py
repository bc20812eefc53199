"""An encoder-only Transformer, which labels its input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import scope
from mtf_lib.data.examples.labels import LabelExamples, StartedLabelExamples
from mtf_lib.data.examples.numbers import NumberExamples, StartedNumberExamples
from mtf_lib.interfaces.decoder import ParallelDecoder
from mtf_lib.interfaces.objective import Objective
from mtf_lib.interfaces.predictions import Predictions
from mtf_lib.layers.context import Context, Output, Report
from mtf_lib.layers.linear import linear
from mtf_lib.layers.logits import LazyLogits
from mtf_lib.layers.pooling import pooled
from mtf_lib.models.bases.labeller import Labeller, NumberGiver
from mtf_lib.models.bases.text_classifier import check_classes, class_logits
from mtf_lib.models.transformers.transformer import CheckedStack, Transformer
from mtf_lib.objectives.classification import Classification
from mtf_lib.objectives.likelihood import Likelihood
from mtf_lib.objectives.regression import Regression
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import OneOf, Rate


@dataclass(frozen=True, kw_only=True)
class Encoder(Transformer):
    """A classifier of texts, words or tokens, in which every token sees its whole example.

    Attributes:
        label_each: With 'sequence' a pair's target is one of `classes`, predicted from the mean of
            the hidden states. With 'word' it has one for each word of the input, parted by spaces
            and predicted at the word's first token. With 'token' it is a text of as many tokens as
            the input, and there are no `classes`.
        classes: The labels that it chooses among.
        adds_start: A start token stands before each input, such as BERT's [CLS].
        pooling: With 'first', a sequence's class comes from its first token's hidden state, by way
            of a dense layer and tanh, as in BERT.
        head_dropout_rate: Applies just before the linear map to `classes` or to a number.
        regression: Each sequence's target is a number, and there are no `classes`.
    """

    encoder: CheckedStack
    label_each: Annotated[str, OneOf("sequence", "word", "token")] = "sequence"
    classes: Sequence[str | int] = ()
    adds_start: bool = False
    pooling: Annotated[str, OneOf("mean", "first")] = "mean"
    head_dropout_rate: Rate = 0.0
    regression: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.regression:
            if self.classes or self.label_each != "sequence":
                raise UserError(
                    "Encoder.regression needs Encoder.classes = [] and label_each = 'sequence'."
                )
        elif self.label_each == "token":
            if self.classes:
                raise UserError(
                    "With Encoder.label_each = 'token', the classes are the vocabulary. Set "
                    "Encoder.classes = []."
                )
        else:
            check_classes("Encoder.classes", self.classes)
        if self.classes and self.loss_chunks not in (None, 1):
            raise UserError("Encoder.loss_chunks is only for label_each = 'token'.")

    @property
    def example_format(self) -> LabelExamples:
        """It reads pairs of a text and its labels: one for the text, each word or each token."""
        if self.regression:
            return StartedNumberExamples() if self.adds_start else NumberExamples()
        examples = StartedLabelExamples if self.adds_start else LabelExamples
        return examples(tuple(map(str, self.classes)), self.label_each)

    def default_objective(self) -> Objective:
        """It minimizes the labels' cross-entropy. With named classes, evaluation also gives F1."""
        if self.regression:
            return Regression()
        return Classification() if self.classes else Likelihood()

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
            hidden = pooled(hidden, context, self.pooling)
            if self.pooling == "first":
                features = mtf.Dimension("_features", self.d_model)
                hidden = mtf.tanh(
                    linear(hidden, "pooler", [self._d_model], [features], use_bias=True)
                )
        with scope("head"):
            hidden = context.dropout(hidden, self.head_dropout_rate)
        return class_logits(hidden, 1 if self.regression else len(self.classes))

    def predict_targets(self, batch: Batch, random: RandomStream | None = None) -> Predictions:
        """A distribution for each label. A number has none."""
        if self.regression:
            raise UserError(
                "With Encoder.regression, a target is a number, and has no probability."
            )
        return super().predict_targets(batch, random)

    def predict_values(
        self, batch: Batch, random: RandomStream | None
    ) -> tuple[Output, mtf.Tensor]:
        """With `regression`: the predicted number and the true one, at each token."""
        if not self.regression:
            raise UserError("The objective Regression needs Encoder.regression = True.")
        self._check_row_length(batch)
        logits, report = self.target_logits(batch, random)
        bits = batch["targets"]
        targets = ops.elementwise(lambda x: tf.bitcast(x, tf.float32), bits, dtype=tf.float32)
        return Output(mtf.reshape(logits.value, bits.shape), report=report), targets

    def make_decoder(self) -> ParallelDecoder:
        """A decoder that gives the likeliest class at every token, or the number, in one pass."""
        return NumberGiver(self) if self.regression else Labeller(self)
