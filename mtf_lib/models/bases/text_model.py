"""A user's language model, which need know nothing of decoding."""

from abc import abstractmethod
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream
from mtf_lib.core.rows import gather_rows
from mtf_lib.data.examples.continuation import ContinuationExamples
from mtf_lib.data.examples.text import TextExamples
from mtf_lib.interfaces.decoder import Decoder, Prompts
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.interfaces.objective import Objective
from mtf_lib.layers.context import Context, Report, State
from mtf_lib.layers.embedding import vocab_dimension
from mtf_lib.layers.logits import LazyLogits
from mtf_lib.objectives.likelihood import Likelihood
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count


@dataclass(frozen=True, kw_only=True)
class TextModel(TokenModel):
    """The base of a language model of your own. Write `predict`.

    To decode, that is given a whole row of `max_length` again for each new token. For something
    faster, also write `make_decoder`.
    """

    max_length: Count = 256

    @abstractmethod
    def predict(self, ids: mtf.Tensor, context: Context) -> mtf.Tensor:
        """From `ids`, [batch, length], to the logits of each next token, along `self.vocab`.

        None may depend on a later token. A row may hold several examples: see `context.tokens`.
        """

    @property
    def vocab(self) -> mtf.Dimension:
        """The dimension of the logits, which is `vocab_size` rounded up.

        The rounding lets the devices split it evenly.
        """
        return vocab_dimension(self.vocab_size)

    @property
    def example_format(self) -> TextExamples:
        """It reads documents, or pairs whose target continues the input as one text."""
        return ContinuationExamples()

    @property
    def shortest_row(self) -> int:
        """The least sequence length at which a forward pass is sure to create all its variables.

        That is `max_length`, since a user's model may have weights for each position.
        """
        return self.max_length

    def default_objective(self) -> Objective:
        """Unless the run names another objective, it minimizes the targets' cross-entropy."""
        return Likelihood()

    def target_logits(self, batch: Batch, random: RandomStream | None) -> tuple[LazyLogits, Report]:
        """The logits that the subclass's `predict` gives for packed rows, and an empty report."""
        context = Context.of_rows(batch["segment"], batch["position"], random)
        logits = _checked_logits(self, batch["inputs"], context)
        return LazyLogits(logits, self.vocab_size), Report()

    def make_decoder(self) -> Decoder:
        """A decoder with no cache, which runs `predict` on the whole row for each new token."""
        return _WholeRowDecoder(self)


def _checked_logits(model: TextModel, ids: mtf.Tensor, context: Context) -> mtf.Tensor:
    """What the model's `predict` gives, as [batch, length, vocab]. Any other shape is an error."""
    logits = model.predict(ids, context)
    shape = ids.shape + model.vocab
    if set(getattr(logits, "shape", ())) != set(shape):
        raise UserError(
            f"{type(model).__name__}.predict must give logits of {shape}, not "
            f"{getattr(logits, 'shape', logits)}."
        )
    return mtf.transpose(logits, shape)


class _WholeRowDecoder(Decoder):
    """Runs a model over all the text so far for each new token. That text is its state."""

    def __init__(self, model: TextModel) -> None:
        self._model = model
        self._length = mtf.Dimension("length", model.max_length)

    def _next_logits(self, text: mtf.Tensor, newest: mtf.Tensor) -> mtf.Tensor:
        """The logits after the place `newest` of each text. Texts are [batch, ..., length]."""
        places = ops.indices(text.mesh, self._length)
        is_token = mtf.to_int32(mtf.less_equal(mtf.broadcast(places, text.shape), newest))
        # Each of a row's beams is a row to the model.
        rows = [mtf.Dimension("batch", (text.shape - self._length).size), self._length]
        segment = mtf.reshape(is_token, rows)
        context = Context.of_rows(segment, segment * places)
        logits = _checked_logits(self._model, mtf.reshape(text, rows), context)
        logits = mtf.reshape(logits, text.shape + self._model.vocab)
        at_newest = ops.select(mtf.equal(places, newest), logits, 0)
        return mtf.reduce_sum(at_newest, reduced_dim=self._length)

    def prefill(self, prompts: Prompts) -> tuple[mtf.Tensor, State]:
        """Moves each prompt to the start of its row, since a model may count on starting there.

        It returns the logits of the first new token, and as the state those rows of ids. The
        prompts arrive padded on the left.
        """
        prompt_length = prompts.ids.shape[-1]
        self._prompt_end = -prompts.padding + (prompt_length.size - 1)
        source = ops.elementwise(
            lambda padding, place: tf.where(
                place + padding < prompt_length.size, place + padding, -1
            ),
            prompts.padding,
            ops.indices(prompts.ids.mesh, self._length),
        )
        text = gather_rows(prompts.ids, prompt_length, source)
        return self._next_logits(text, self._prompt_end), (text,)

    def step(
        self, token: mtf.Tensor, generated: mtf.Tensor, state: State
    ) -> tuple[mtf.Tensor, State]:
        """Appends the token to each text, and runs the model over them.

        It returns the next token's logits and the new `state`, which is the rows of ids so far.
        `generated` counts the new tokens so far, with `token`.
        """
        (text,) = state
        newest = self._prompt_end + generated
        is_old = mtf.not_equal(ops.indices(token.mesh, self._length), newest)
        text = ops.select(is_old, text, token)
        return self._next_logits(text, newest), (text,)
