"""What the Transformers over text share: their settings, embeddings and output layer."""

from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.variables import scope
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.interfaces.objective import Objective
from mtf_lib.layers.embedding import Embedding, vocab_dimension
from mtf_lib.layers.logits import LazyLogits
from mtf_lib.layers.norms import Norm
from mtf_lib.layers.sinusoids import Sinusoids
from mtf_lib.layers.stack import Stack
from mtf_lib.objectives.likelihood import Likelihood
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import (
    Count,
    CountOrZero,
    InstanceOf,
    KnownAs,
    NonNegative,
    OneOf,
    Positive,
)

CheckedStack = Annotated[Stack, InstanceOf(Stack)]
ActivationDtype = Annotated[str, OneOf("float32", "bfloat16"), KnownAs("activation_dtype")]


@dataclass(frozen=True, kw_only=True)
class Transformer(TokenModel):
    """The base of the models that put tokens through stacks of blocks.

    Attributes:
        learned_positions: Add a vector for each position, from a table of `max_length` rows.
        sinusoids: Add these fixed vectors instead.
        embedding_scale: Multiplies the embeddings of tokens.
        scale_embedding: Multiply them by `d_model ** 0.5` as well.
        zero_padding: The id 0 is embedded as zeros, as in Tensor2Tensor.
        first_position: The table of positions has this many unused rows first, as RoBERTa's has.
        token_types: The rows of BERT's table of token types. Every token gets the first.
        embedding_norm: Applies to the sum of those vectors.
        tie_output: Use the token embedding as the output matrix.
        scale_tied_output: Multiply tied logits by `d_model ** -0.5`.
        logit_cap: Logits become `cap * tanh(logits / cap)`.
        embedding_stddev: That of the embeddings' first values.
        loss_chunks: Compute the logits in up to this many parts, one after the other. None
            chooses by their size. Outside training, large logits get more parts.
        base_width: Turns muP on. A learning rate that suits this `d_model` then suits any other.
    """

    d_model: Count
    learned_positions: bool = True
    sinusoids: Annotated[Sinusoids, InstanceOf(Sinusoids)] | None = None
    embedding_scale: Positive = 1.0
    scale_embedding: bool = False
    zero_padding: bool = False
    first_position: CountOrZero = 0
    token_types: CountOrZero = 0
    embedding_norm: Norm | None = None
    tie_output: bool = True
    scale_tied_output: bool = True
    logit_cap: Positive | None = None
    embedding_stddev: NonNegative = 1.0
    activation_dtype: ActivationDtype = "float32"
    loss_chunks: Count | None = None
    base_width: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sinusoids and self.learned_positions:
            name = type(self).__name__
            raise UserError(f"With {name}.sinusoids, set {name}.learned_positions = False.")

    def default_objective(self) -> Objective:
        """Unless the run names another objective, it minimizes the targets' cross-entropy."""
        return Likelihood()

    @property
    def reads_longer_rows(self) -> bool:
        """Whether rows may pass `max_length`. Only a learned table of positions ends there."""
        return not self.learned_positions

    @property
    def width_ratio(self) -> float:
        """Under muP, `d_model` over `base_width`. Otherwise 1."""
        return self.d_model / (self.base_width or self.d_model)

    @property
    def _d_model(self) -> mtf.Dimension:
        return mtf.Dimension("d_model", self.d_model)

    def _token_table(self, name: str, stddev: float) -> Embedding:
        """A table with a vector for each id of the vocabulary."""
        return Embedding(name, vocab_dimension(self.vocab_size), self._d_model, stddev)

    def _position_table(self, name: str, rows: mtf.Dimension) -> Embedding:
        """A small table of vectors that are added to tokens by where they stand."""
        return Embedding(name, rows, self._d_model, self.embedding_stddev, use="position_table")

    def embed(self, ids: mtf.Tensor, table: str = "embedding") -> mtf.Tensor:
        """The float32 vector of each token, from the table of that name."""
        x = self._token_table(table, self.embedding_stddev).look_up(ids)
        if self.zero_padding:
            x = ops.select(mtf.not_equal(ids, 0), x, 0)
        scale = self.embedding_scale * (self.d_model**0.5 if self.scale_embedding else 1)
        return x if scale == 1 else x * scale

    def add_positions(self, x: mtf.Tensor, position: mtf.Tensor) -> mtf.Tensor:
        """Embedded tokens plus the vectors of their positions, if any, in `activation_dtype`.

        BERT's token type and norm, if the model has them, come here too.
        """
        if self.learned_positions:
            rows = mtf.Dimension("max_length", self.first_position + self.max_length)
            row = position + self.first_position if self.first_position else position
            x += self._position_table("positions", rows).look_up(row)
        elif self.sinusoids:
            x += self.sinusoids(position, self._d_model)
        if self.token_types:
            table = self._position_table("token_types", mtf.Dimension("_types", self.token_types))
            x += table.look_up(mtf.constant(x.mesh, 0, dtype=tf.int32))
        if self.embedding_norm:
            with scope("embedding_norm"):
                x = self.embedding_norm(x)
        return mtf.cast(x, tf.as_dtype(self.activation_dtype))

    def output_layer(self, hidden: mtf.Tensor) -> LazyLogits:
        """The logits over the vocabulary, for hidden states of [..., d_model].

        They are lazy: the product with the output matrix is left for later, so that a loss can
        compute it in chunks.
        """
        scale = (self.base_width or self.d_model) ** -0.5
        if self.width_ratio != 1:
            hidden /= self.width_ratio
        if not self.tie_output:
            output = self._token_table("output", scale)
        else:
            output = self._token_table("embedding", self.embedding_stddev)
            if self.scale_tied_output:
                hidden *= scale
        table = output.table(hidden.mesh, hidden.dtype)
        return LazyLogits(hidden, self.vocab_size, table, self.logit_cap, self.loss_chunks)
