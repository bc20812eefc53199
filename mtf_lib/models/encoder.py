"""An encoder-only Transformer, which labels its input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream
from mtf_lib.layers.context import Context, as_memory
from mtf_lib.layers.linear import linear
from mtf_lib.layers.stack import Stack, StackOutput
from mtf_lib.models.form import Form, Kind
from mtf_lib.models.transformer import Transformer
from mtf_lib.system.checks import check_choice, check_count, check_part
from mtf_lib.system.errors import UserError

MAX_CLASSES = 2**16 - 1


@dataclass(frozen=True, kw_only=True)
class Encoder(Transformer):
    """Every token sees its whole example.

    Attributes:
        label_each: With 'sequence' a pair's target is one of `classes`, predicted from the mean of
            the features. With 'word' it has one for each word of the input, parted by spaces and
            predicted at the word's first token. With 'token' it is a text of as many tokens as
            the input, and there are no `classes`.
    """

    encoder: Stack
    label_each: str = "sequence"
    classes: Sequence[str | int] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_part("Encoder.encoder", self.encoder, Stack)
        check_choice("Encoder.label_each", self.label_each, ["sequence", "word", "token"])
        if self.label_each == "token":
            if self.classes:
                raise UserError(
                    "With Encoder.label_each = 'token', the classes are the vocabulary. Set "
                    "Encoder.classes = []."
                )
        elif not isinstance(self.classes, list | tuple) or not (
            1 < len(set(self.form.labels)) == len(self.classes)
        ):
            raise UserError(
                "Encoder.classes takes two or more different names, such as ['no', 'yes'], "
                f"not {self.classes!r}."
            )
        check_count("The number of Encoder.classes", len(self.classes), 0, MAX_CLASSES)
        if self.classes and self.loss_chunks not in (None, 1):
            raise UserError("Encoder.loss_chunks is only for label_each = 'token'.")

    @property
    def form(self) -> Form:
        return Form(Kind.LABELLED, tuple(map(str, self.classes)), self.label_each)

    @property
    def class_count(self) -> int:
        return len(self.classes) or self.vocab_size

    @property
    def depends_on_padding(self) -> bool:
        return self.encoder.depends_on_padding

    def read(self, batch: Batch, random: RandomStream | None) -> StackOutput:
        context = Context.of_rows(batch["segment"], batch["position"], random, causal=False)
        x = self._embedding().look_up(batch["inputs"])
        found = self._through("encoder", self.encoder, x, context)
        if self.label_each != "sequence":
            return found
        related = mtf.cast(context.visible(context.tokens, context.memory), tf.float32)
        shares = related / mtf.reduce_sum(related, output_shape=batch["segment"].shape)
        mean = mtf.einsum([mtf.cast(shares, found.value.dtype), as_memory(found.value)], x.shape)
        return replace(found, value=mean)

    @property
    def _has_table_logits(self) -> bool:
        return not self.classes

    def logits(self, features: mtf.Tensor) -> mtf.Tensor:
        if not self.classes:
            return super().logits(features)
        labels = mtf.Dimension("labels", len(self.classes))
        return linear(features, "labels", [features.shape[-1]], [labels], use_bias=True)
