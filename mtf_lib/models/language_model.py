"""A decoder-only Transformer."""

from collections.abc import Mapping
from dataclasses import dataclass

from mtf_lib.core import ops
from mtf_lib.core.compat import mtf, tf
from mtf_lib.core.errors import UserError, check_choice, check_count, check_number, check_part
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import scope
from mtf_lib.layers.context import Context
from mtf_lib.layers.embedding import Embedding, vocab_dimension
from mtf_lib.layers.losses import cross_entropy
from mtf_lib.layers.stack import Cache, Features, Stack
from mtf_lib.models.loss import Loss


@dataclass(frozen=True)
class LanguageModel:
    """Predicts each token from those before it.

    Attributes:
        max_length: The most tokens that it reads at once, and the rows of the position table.
        tie_output: Use the token embedding as the output matrix.
        scale_tied_output: Multiply tied logits by `d_model ** -0.5`.
        label_smoothing: Applies in training only, as does `z_loss`.
    """

    vocab_size: int
    max_length: int
    d_model: int
    decoder: Stack
    learned_positions: bool = True
    tie_output: bool = True
    scale_tied_output: bool = True
    embedding_stddev: float = 1.0
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    activation_dtype: str = "float32"

    def __post_init__(self) -> None:
        for setting in "vocab_size", "max_length", "d_model":
            check_count(f"LanguageModel.{setting}", getattr(self, setting))
        check_part("LanguageModel.decoder", self.decoder)
        check_number("LanguageModel.embedding_stddev", self.embedding_stddev)
        check_number("LanguageModel.label_smoothing", self.label_smoothing, below=1)
        check_number("LanguageModel.z_loss", self.z_loss)
        check_choice("activation_dtype", self.activation_dtype, ["float32", "bfloat16"])

    def _table(self, name: str, rows: mtf.Dimension, stddev: float) -> Embedding:
        return Embedding(name, rows, mtf.Dimension("d_model", self.d_model), stddev)

    @property
    def _embedding(self) -> Embedding:
        return self._table("embedding", vocab_dimension(self.vocab_size), self.embedding_stddev)

    def features(self, ids: mtf.Tensor, context: Context, cache: Cache = ()) -> Features:
        x = self._embedding.look_up(ids)
        with scope("decoder"):
            if self.learned_positions:
                rows = mtf.Dimension("max_length", self.max_length)
                positions = self._table("positions", rows, self.embedding_stddev)
                x += positions.look_up(context.tokens.position)
            return self.decoder(mtf.cast(x, tf.as_dtype(self.activation_dtype)), context, cache)

    def logits(self, features: mtf.Tensor) -> mtf.Tensor:
        """Over the dimension `vocab`, whose ids from `vocab_size` up are filler."""
        scale = self.d_model**-0.5
        if not self.tie_output:
            return self._table("output", vocab_dimension(self.vocab_size), scale).logits(features)
        return self._embedding.logits(features * scale if self.scale_tied_output else features)

    def loss(self, batch: Mapping[str, mtf.Tensor], random: RandomStream | None = None) -> Loss:
        """The loss on packed rows. With `random` it is the training loss."""
        length = batch["inputs"].shape[-1].size
        if self.learned_positions and length > self.max_length:
            raise UserError(
                f"Rows of {length} tokens need more positions than LanguageModel.max_length, "
                f"which is {self.max_length}."
            )
        context = Context.of_rows(batch["segment"], batch["position"], random)
        features = self.features(batch["inputs"], context)
        extras = (self.label_smoothing, self.z_loss) if context.training else ()
        losses = cross_entropy(
            self.logits(features.value), batch["targets"], self.vocab_size, *extras
        )

        real = mtf.not_equal(batch["segment"], 0)
        tokens = mtf.reduce_sum(mtf.cast(real, tf.int32))
        nats, objective = (
            mtf.reduce_sum(ops.select(real, x, 0)) for x in (losses.nats, losses.objective)
        )
        objective /= mtf.maximum(mtf.cast(tokens, tf.float32), 1.0)
        report = features.report
        return Loss(mtf.add_n([objective, *report.losses.values()]), nats, tokens, report)
