"""A user's language model, which need know nothing of decoding."""

from abc import abstractmethod
from dataclasses import dataclass, field

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream
from mtf_lib.core.rows import gather_rows
from mtf_lib.layers.context import Context, Report
from mtf_lib.layers.embedding import vocab_dimension
from mtf_lib.layers.stack import Cache, StackOutput
from mtf_lib.models.form import Form, Kind
from mtf_lib.models.transformer import Transformer
from mtf_lib.system.errors import UserError


@dataclass(frozen=True, kw_only=True)
class TextModel(Transformer):
    """Write `predict`. To decode, it is given a row of `max_length` again for each new token."""

    max_length: int = 256
    # `predict` makes its own embeddings and logits, so these are no settings here.
    d_model: int = field(default=1, init=False, repr=False)
    learned_positions: bool = field(default=True, init=False, repr=False)
    tie_output: bool = field(default=True, init=False, repr=False)
    scale_tied_output: bool = field(default=True, init=False, repr=False)
    embedding_stddev: float = field(default=1.0, init=False, repr=False)
    activation_dtype: str = field(default="float32", init=False, repr=False)
    loss_chunks: int | None = field(default=None, init=False, repr=False)

    @abstractmethod
    def predict(self, ids: mtf.Tensor, context: Context) -> mtf.Tensor:
        """From `ids`, [batch, length], to the logits of each next token, along `self.vocab`.

        None may depend on a later token. A row may hold several examples: see `context.tokens`.
        """

    @property
    def vocab(self) -> mtf.Dimension:
        return vocab_dimension(self.vocab_size)

    @property
    def form(self) -> Form:
        return Form(Kind.CONTINUED)

    def logits(self, features: mtf.Tensor) -> mtf.Tensor:
        return features

    def _logits(self, ids: mtf.Tensor, context: Context) -> mtf.Tensor:
        logits, shape = self.predict(ids, context), ids.shape + self.vocab
        if set(getattr(logits, "shape", ())) != set(shape):
            raise UserError(
                f"{type(self).__name__}.predict must give logits of {shape}, not "
                f"{getattr(logits, 'shape', logits)}."
            )
        return mtf.transpose(logits, shape)

    def read(self, batch: Batch, random: RandomStream | None) -> StackOutput:
        context = Context.of_rows(batch["segment"], batch["position"], random)
        return StackOutput(self._logits(batch["inputs"], context), (), Report())

    def features(self, ids: mtf.Tensor, context: Context, cache: Cache = ()) -> StackOutput:
        """The logits after a prompt, or after one more token. The cache is the text so far."""
        length = mtf.Dimension("length", self.max_length)
        places, newest = ops.indices(ids.mesh, length), context.tokens.position
        if cache:
            row = ops.select(mtf.not_equal(places, newest), cache[0][0], ids)
        else:  # Prompts are padded on the left, and a model may count on starting at the left.
            prompt = ids.shape[-1]
            newest = ops.last(newest, prompt)
            source = ops.elementwise(
                lambda last, place: tf.where(place <= last, place + prompt.size - 1 - last, -1),
                newest,
                places,
            )
            row = gather_rows(ids, prompt, source)
        real = mtf.to_int32(mtf.less_equal(mtf.broadcast(places, row.shape), newest))
        texts = row.shape - length  # Each of a row's beams is a row to the model.
        flat = [mtf.Dimension("batch", texts.size), length]
        segment = mtf.reshape(real, flat)
        logits = self._logits(mtf.reshape(row, flat), Context.of_rows(segment, segment * places))
        logits = mtf.reshape(logits, row.shape + self.vocab)
        logits = ops.select(mtf.equal(places, newest), logits, 0)
        logits = mtf.reduce_sum(logits, reduced_dim=length)
        return StackOutput(mtf.broadcast(logits, ids.shape + self.vocab), ((row,),), Report())
