"""How a model gives its output for some prompts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.rows import gather_rows, take_along
from mtf_lib.data.features import Feature
from mtf_lib.layers.context import Context, EncoderOutput, State, Tokens
from mtf_lib.layers.logits import LazyLogits


def left_padded(index: mtf.Tensor, padding: mtf.Tensor) -> Tokens:
    """The segment and position of the tokens at `index`, in rows that are padded on the left.

    `padding` counts each row's padding tokens. The segment is 0 for those and 1 for real ones,
    whose positions count from 0.
    """
    position = mtf.sub(index, padding, padding.shape + index.shape)
    segment = mtf.cast(mtf.greater_equal(position, 0), tf.int32)
    return Tokens(segment, mtf.maximum(position, 0), index)


@dataclass(frozen=True)
class Prompts:
    """A batch of prompts, padded on the left, so that each ends at the end of `length`.

    Attributes:
        ids: [batch, length].
        padding: [batch]. How many places of each row are padding.
        max_new_tokens: The most tokens that will be generated after them.
        start_id: The token that an encoder-decoder's output starts from.
    """

    ids: mtf.Tensor
    padding: mtf.Tensor
    max_new_tokens: int
    start_id: int

    @cached_property
    def tokens(self) -> Tokens:
        """Each token's `segment`, which is 0 for padding and else 1, and its `position`."""
        return left_padded(ops.indices(self.ids.mesh, self.ids.shape[-1]), self.padding)

    def moved_to_start(self) -> tuple[mtf.Tensor, mtf.Tensor]:
        """The ids and their segments, with each prompt at the start of its row, as in training."""
        index = self.padding + ops.indices(self.ids.mesh, self.ids.shape[-1])
        return take_along(self.ids, "length", index), take_along(
            self.tokens.segment, "length", index
        )

    def arrays(self, features: Sequence[Feature]) -> dict[str, mtf.Tensor]:
        """Further inputs of the step, such as the sound that each prompt goes with."""
        (batch,) = self.padding.shape
        return {
            x.name: self.ids.graph.input(
                x.name, [batch, *(mtf.Dimension(*dim) for dim in x.dims)], tf.as_dtype(x.dtype)
            )
            for x in features
        }

    def start_only(self) -> "Prompts":
        """What the decoder of an encoder-decoder begins with: rows of just the start token."""
        no_padding = mtf.zeros_like(self.padding)
        one_token = no_padding.shape + mtf.Dimension("length", 1)
        start = mtf.broadcast(no_padding + self.start_id, one_token)
        return replace(self, ids=start, padding=no_padding)


class Decoder(ABC):
    """Generates a token at a time: one pass over the prompts, and then a step for each token.

    A model makes a new one for each compiled step, so `prefill` may keep on `self` any tensors
    that `step` will only read. What changes is the state: a tuple of tensors that have `batch`
    first, and keep their shapes. Under beam search, tokens and states have a further dimension
    after `batch`.

    Attributes:
        whole_dimensions: A layout's rules for these do not apply, since a step has one token.
    """

    whole_dimensions: ClassVar[tuple[str, ...]] = ("length",)

    @abstractmethod
    def prefill(self, prompts: Prompts) -> tuple[mtf.Tensor, State]:
        """The logits of the first new token, [batch, vocab], and the state for the first step.

        It runs the model over all the prompts at once. The state is whatever changes from token to
        token, such as attention's cached keys and values.
        """

    @abstractmethod
    def step(
        self, token: mtf.Tensor, generated: mtf.Tensor, state: State
    ) -> tuple[mtf.Tensor, State]:
        """Reads each row's newest token. Gives the logits of the next one, and the new state.

        `generated` is how many new tokens there are so far, this one included.
        """

    def reorder(self, state: State, parent: mtf.Tensor, generated: mtf.Tensor) -> State:
        """Gives each beam the state of its `parent`, [batch, beams], after a step.

        In beam search, `parent` is the index of the beam that each one extends. `generated` counts
        the new tokens so far, so that an override can move only those.
        """
        return tuple(gather_rows(x, parent.shape[1], parent) for x in state)


class PagedDecoder(ABC):
    """A decoder that can also read the tokens of many texts side by side, with a cache in pages."""

    def encode(self, prompts: Prompts) -> EncoderOutput | None:
        """What cross-attention reads of the prompts. None if they begin the text instead."""
        return None

    @abstractmethod
    def read(self, ids: mtf.Tensor, context: Context) -> mtf.Tensor:
        """The last hidden state of each token, whose cache is `context.paged`.

        It raises `CannotPage` if a layer has a state of its own.
        """

    @abstractmethod
    def logits(self, hidden: mtf.Tensor) -> LazyLogits:
        """The logits of the token after each of some hidden states."""


class ParallelDecoder(ABC):
    """Gives a whole output at once, with one id for each token of the prompt.

    Attributes:
        logits: A classifier's `decode` also leaves these here, [batch, length, classes].
    """

    whole_dimensions: ClassVar[tuple[str, ...]] = ("length",)
    logits: mtf.Tensor | None = None

    @abstractmethod
    def decode(self, prompts: Prompts) -> mtf.Tensor:
        """The likeliest output, [batch, length], padded as the prompts are."""
