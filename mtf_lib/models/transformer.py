"""What the Transformers over text share: embeddings, logits and the loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import Batch, divisor
from mtf_lib.core.random import RandomStream
from mtf_lib.core.subgraph import Tensors
from mtf_lib.core.variables import scope
from mtf_lib.layers.chunked_loss import (
    chunk_count,
    chunk_count_without_gradients,
    mapped_in_chunks,
    summed_in_chunks,
)
from mtf_lib.layers.context import Context
from mtf_lib.layers.embedding import Embedding, logits_of, vocab_dimension
from mtf_lib.layers.losses import TokenLosses, cross_entropy, rank
from mtf_lib.layers.stack import Cache, Stack, StackOutput
from mtf_lib.models.form import UNSCORED, Form
from mtf_lib.models.loss import TextLoss, TokenScores
from mtf_lib.system.checks import (
    check_choice,
    check_count,
    check_number,
    check_part,
    check_switches,
)
from mtf_lib.system.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Transformer(ABC):
    """Settings of all such models.

    Attributes:
        max_length: The most tokens that a stack reads at once, and the rows of a position table.
        tie_output: Use the token embedding as the output matrix.
        scale_tied_output: Multiply tied logits by `d_model ** -0.5`.
        label_smoothing: Applies in training only, as does `z_loss`.
        loss_chunks: Compute the logits in up to this many parts, one after the other. None
            chooses by their size. Outside training, large logits get more parts.
    """

    vocab_size: int
    max_length: int
    d_model: int
    learned_positions: bool = True
    tie_output: bool = True
    scale_tied_output: bool = True
    embedding_stddev: float = 1.0
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    activation_dtype: str = "float32"
    loss_chunks: int | None = None

    def __post_init__(self) -> None:
        check_switches(self)
        name = type(self).__name__
        for setting in "vocab_size", "max_length", "d_model":
            check_count(f"{name}.{setting}", getattr(self, setting))
        check_number(f"{name}.embedding_stddev", self.embedding_stddev)
        check_number(f"{name}.label_smoothing", self.label_smoothing, below=1)
        check_number(f"{name}.z_loss", self.z_loss)
        if self.loss_chunks is not None:
            check_count(f"{name}.loss_chunks", self.loss_chunks)
        check_choice("activation_dtype", self.activation_dtype, ["float32", "bfloat16"])

    @property
    @abstractmethod
    def form(self) -> Form: ...

    @abstractmethod
    def read(self, batch: Batch, random: RandomStream | None) -> StackOutput:
        """The features from which each of the batch's targets is predicted."""

    @property
    def class_count(self) -> int:
        """How many of the logits are real. The rest are filler."""
        return self.vocab_size

    @property
    def depends_on_padding(self) -> bool:
        """Whether the result for an input depends on how far it is padded."""
        return False

    def _table(self, name: str, rows: mtf.Dimension, stddev: float) -> Embedding:
        return Embedding(name, rows, mtf.Dimension("d_model", self.d_model), stddev)

    def _embedding(self, name: str = "embedding") -> Embedding:
        return self._table(name, vocab_dimension(self.vocab_size), self.embedding_stddev)

    def _through(
        self, name: str, stack: Stack, x: mtf.Tensor, context: Context, cache: Cache = ()
    ) -> StackOutput:
        """Takes embedded tokens through a stack."""
        with scope(name):
            if self.learned_positions:
                x += self._positions().look_up(context.tokens.position)
            return stack(mtf.cast(x, tf.as_dtype(self.activation_dtype)), context, cache)

    def _positions(self) -> Embedding:
        rows = mtf.Dimension("max_length", self.max_length)
        features = mtf.Dimension("d_model", self.d_model)
        return Embedding("positions", rows, features, self.embedding_stddev, "position_table")

    def _factors(self, features: mtf.Tensor) -> tuple[mtf.Tensor, mtf.Tensor]:
        """The features and the table whose product is the logits."""
        scale, output = self.d_model**-0.5, self._embedding()
        if not self.tie_output:
            output = self._table("output", vocab_dimension(self.vocab_size), scale)
        elif self.scale_tied_output:
            features *= scale
        return features, output.table(features.mesh, features.dtype)

    def logits(self, features: mtf.Tensor) -> mtf.Tensor:
        return logits_of(*self._factors(features))

    @property
    def _has_table_logits(self) -> bool:
        """Whether they are the product of `_factors`, which can be taken in chunks."""
        return type(self).logits is Transformer.logits

    def from_logits(
        self, fn: Callable[..., Tensors], features: mtf.Tensor, *more: mtf.Tensor
    ) -> Tensors:
        """`fn(logits, *more)` for each token, with no gradient, and so with few logits at once."""
        if self._has_table_logits:
            factors = self._factors(features)
            if (count := chunk_count_without_gradients(*factors, self.loss_chunks)) > 1:
                return mapped_in_chunks(count, fn, *factors, *more)
        return fn(self.logits(features), *more)

    def _scored(self, batch: Batch) -> mtf.Tensor:
        """Where a batch, once it is known to fit the model, has a target."""
        length = max(x.shape[-1].size for x in batch.values())
        if self.learned_positions and length > self.max_length:
            raise UserError(
                f"Rows of {length} tokens need more positions than {type(self).__name__}."
                f"max_length, which is {self.max_length}."
            )
        is_token = mtf.not_equal(batch["segment"], 0)
        return mtf.logical_and(is_token, mtf.not_equal(batch["targets"], UNSCORED))

    def token_scores(self, batch: Batch) -> TokenScores:
        """What evaluation and scoring need to know of packed rows."""

        def score(logits: mtf.Tensor, targets: mtf.Tensor) -> Tensors:
            nats = cross_entropy(logits, targets, self.class_count).nats
            return [nats, rank(logits, targets, self.class_count)]

        scored = self._scored(batch)
        nats, ranks = self.from_logits(score, self.read(batch, None).value, batch["targets"])
        return TokenScores(scored, ops.select(scored, nats, 0), ops.select(scored, ranks, 0))

    def _scores(
        self,
        features: mtf.Tensor,
        targets: mtf.Tensor,
        scored: mtf.Tensor,
        training: bool,
        chunked: bool,
    ) -> tuple[mtf.Tensor, mtf.Tensor, mtf.Tensor]:
        """The logits, which cost nothing unless they are read, the objective's sum, and nats."""

        def score(logits: mtf.Tensor, targets: mtf.Tensor) -> TokenLosses:
            extras = (self.label_smoothing, self.z_loss) if training else ()
            return cross_entropy(logits, targets, self.class_count, *extras)

        logits = self.logits(features)
        if training and chunked and self._has_table_logits:
            factors = self._factors(features)
            if (count := chunk_count(*factors, self.loss_chunks)) > 1:
                return logits, *summed_in_chunks(count, score, *factors, targets, scored)
        losses = score(logits, targets)
        return logits, mtf.reduce_sum(ops.select(scored, losses.objective, 0)), losses.nats

    def loss(
        self, batch: Batch, random: RandomStream | None = None, chunked: bool = True
    ) -> TextLoss:
        """The loss on packed rows. With `random` it is the training loss.

        A caller that reads the whole logits anyway gains nothing by having it `chunked`.
        """
        scored = self._scored(batch)
        features, targets = self.read(batch, random), batch["targets"]
        tokens = mtf.reduce_sum(mtf.cast(scored, tf.int32))
        logits, total, nats = self._scores(
            features.value, targets, scored, random is not None, chunked
        )
        objective = mtf.add_n([total / divisor(tokens), *features.report.losses.values()])
        nats = ops.select(scored, nats, 0)
        return TextLoss(
            objective, mtf.reduce_sum(nats), tokens, features.report, logits, scored, nats
        )


@dataclass(frozen=True, kw_only=True)
class WithDecoder(Transformer):
    """Predicts each token from those before it."""

    decoder: Stack

    def __post_init__(self) -> None:
        super().__post_init__()
        check_part(f"{type(self).__name__}.decoder", self.decoder, Stack)

    def features(self, ids: mtf.Tensor, context: Context, cache: Cache = ()) -> StackOutput:
        x = self._embedding().look_up(ids)
        return self._through("decoder", self.decoder, x, context, cache)
