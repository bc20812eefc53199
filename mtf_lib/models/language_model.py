"""Decoder-only Transformers."""

from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream
from mtf_lib.layers.context import Context
from mtf_lib.layers.stack import StackOutput
from mtf_lib.models.form import UNSCORED, Form, Kind
from mtf_lib.models.transformer import WithDecoder


@dataclass(frozen=True, kw_only=True)
class LanguageModel(WithDecoder):
    """Predicts each token from those before it. A pair's target continues its input."""

    @property
    def form(self) -> Form:
        return Form(Kind.CONTINUED)

    def _prefix(self, batch: Batch) -> mtf.Tensor | None:
        return None

    def read(self, batch: Batch, random: RandomStream | None) -> StackOutput:
        prefix = self._prefix(batch)
        context = Context.of_rows(batch["segment"], batch["position"], random, prefix=prefix)
        return self.features(batch["inputs"], context)


@dataclass(frozen=True, kw_only=True)
class PrefixLanguageModel(LanguageModel):
    """The tokens of a pair's input all see each other. An end of sequence opens the target."""

    @property
    def form(self) -> Form:
        return Form(Kind.PREFIXED)

    def _prefix(self, batch: Batch) -> mtf.Tensor:
        return mtf.cast(mtf.equal(batch["targets"], UNSCORED), tf.int32)
