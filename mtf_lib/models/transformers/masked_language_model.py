"""BERT's masked language model (Devlin et al., 2019)."""

from dataclasses import dataclass, replace
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import Constant, scope, weight
from mtf_lib.data.examples.masked import MaskedExamples
from mtf_lib.data.examples.text import scored_tokens
from mtf_lib.data.features import UNSCORED
from mtf_lib.interfaces.decoder import ParallelDecoder
from mtf_lib.interfaces.predictions import Predictions
from mtf_lib.layers.context import Context, Report
from mtf_lib.layers.embedding import vocab_dimension
from mtf_lib.layers.evaluation_noise import random_by_text
from mtf_lib.layers.feed_forward import ACTIVATIONS
from mtf_lib.layers.linear import linear
from mtf_lib.layers.logits import LazyLogits
from mtf_lib.layers.norms import LayerNorm, Norm
from mtf_lib.models.bases.labeller import Labeller
from mtf_lib.models.transformers.transformer import CheckedStack, Transformer
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import OneOf, Rate


@dataclass(frozen=True, kw_only=True)
class MaskedLanguageModel(Transformer):
    """An encoder that predicts some hidden tokens of a text from all the others.

    Attributes:
        mask_id: The token that stands for a hidden one. The default is the vocabulary's last.
        mask_rate: The share of the tokens that are chosen, and count in the loss.
        random_share: The share of those that become a random token, and not the mask.
        unchanged_share: The share of those that stay as they are.
        activation: That of the layer between the encoder and the output, which `norm` follows.
    """

    encoder: CheckedStack
    mask_id: int | None = None
    mask_rate: Rate = 0.15
    random_share: Rate = 0.1
    unchanged_share: Rate = 0.1
    activation: Annotated[str, OneOf(*ACTIVATIONS)] = "gelu_exact"
    norm: Norm = LayerNorm()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("MaskedLanguageModel.mask_id", self._mask_id, 0, self.vocab_size - 1)
        if self.random_share + self.unchanged_share > 1:
            raise UserError(
                "MaskedLanguageModel.random_share and unchanged_share add up to over 1."
            )

    @property
    def _mask_id(self) -> int:
        return self.vocab_size - 1 if self.mask_id is None else self.mask_id

    @property
    def example_format(self) -> MaskedExamples:
        """It reads documents, each between a start and an end token, and hides tokens itself."""
        return MaskedExamples(self._mask_id)

    def target_logits(self, batch: Batch, random: RandomStream | None) -> tuple[LazyLogits, Report]:
        """The logits over the vocabulary at each token of packed rows, and the layers' report."""
        context = Context.of_rows(batch["segment"], batch["position"], random, causal=False)
        x = self.embed(batch["inputs"])
        with scope("encoder"):
            output = self.encoder(self.add_positions(x, batch["position"]), context)
        with scope("transform"):
            # Its two sides need different names, though both have the size of `d_model`.
            features = mtf.Dimension("_features", self.d_model)
            x = linear(output.value, "dense", [self._d_model], [features], use_bias=True)
            x = mtf.rename_dimension(
                self.norm(ACTIVATIONS[self.activation](x)), "_features", "d_model"
            )
        bias = weight(
            x.mesh, "output_bias", [vocab_dimension(self.vocab_size)], Constant(0), x.dtype
        )
        return replace(self.output_layer(x), bias=bias), output.report

    def _hide_tokens(self, batch: Batch, random: RandomStream) -> Batch:
        """The batch with some tokens chosen: changed in `inputs`, and alone left in `targets`."""
        ids = batch["inputs"]
        dims = ids.shape.dims
        is_chosen = mtf.logical_and(
            random.bernoulli("chosen", dims, self.mask_rate), scored_tokens(batch)
        )
        fate = random.uniform("fate", dims)
        any_token = mtf.cast(random.uniform("token", dims) * self.vocab_size, tf.int32)
        shown = ops.select(mtf.less(fate, self.unchanged_share), ids, any_token)
        is_masked = mtf.greater_equal(fate, self.unchanged_share + self.random_share)
        shown = ops.select(mtf.logical_not(is_masked), shown, self._mask_id)
        return {
            **batch,
            "inputs": ops.select(is_chosen, shown, ids),
            "targets": ops.select(is_chosen, batch["targets"], UNSCORED),
        }

    def predict_targets(self, batch: Batch, random: RandomStream | None = None) -> Predictions:
        """Hides some tokens of packed rows, and predicts those.

        In evaluation `random` is None, and the choice is seeded by each row's text.
        """
        hidden = self._hide_tokens(batch, random or random_by_text(batch))
        return super().predict_targets(hidden, random)

    def make_decoder(self) -> ParallelDecoder:
        """A decoder that gives the likeliest token at every place, and so at each mask."""
        return Labeller(self)
