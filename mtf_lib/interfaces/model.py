"""What the trainer asks of any model, and of a model of text.

Users subclass these, so their members have names that a user's own are unlikely to clash with.
"""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream
from mtf_lib.core.weight_settings import WeightSettings
from mtf_lib.data.examples.base import Examples
from mtf_lib.data.examples.text import TextExamples, scored_tokens
from mtf_lib.interfaces.decoder import Decoder, ParallelDecoder
from mtf_lib.interfaces.predictions import Predictions
from mtf_lib.interfaces.remembering import RemembersArguments
from mtf_lib.layers.context import Report
from mtf_lib.layers.logits import LazyLogits
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count, NonNegative, Rate, Settings

if TYPE_CHECKING:
    from mtf_lib.interfaces.objective import Objective

ModelT = TypeVar("ModelT", bound="BaseModel")


class BaseModel(RemembersArguments, ABC):
    """The root of all models. What a model cannot do, it refuses by name.

    Attributes:
        takes_vocab_size: Its constructor is given the size of the run's vocabulary.
        may_skip_variables: Outside training it may use only some of its checkpoint's variables.
        uses_batch_statistics: In training, an example's result depends on its batch.
        classifies_images: `predict_examples` gives the logits of an image's classes.
        weight_settings: Which of its matrices are narrow or adapted. A run sets them.
    """

    takes_vocab_size: ClassVar[bool] = False
    may_skip_variables: ClassVar[bool] = False
    uses_batch_statistics: ClassVar[bool] = False
    classifies_images: ClassVar[bool] = False
    weight_settings = WeightSettings()

    def with_weight_settings(self: ModelT, settings: WeightSettings) -> ModelT:
        """This model, or a copy of it, whose matrices are narrow or adapted as `settings` say."""
        if settings == self.weight_settings:
            return self
        model = copy.copy(self)
        # A subclass may be a frozen dataclass.
        object.__setattr__(model, "weight_settings", settings)
        return model

    @property
    def width_ratio(self) -> float:
        """Under muP, its width over that for which the learning rate was tuned. Otherwise 1."""
        return 1.0

    @property
    @abstractmethod
    def example_format(self) -> Examples:
        """The format of this model's examples: their arrays, and how data becomes those."""

    @abstractmethod
    def default_objective(self) -> "Objective":
        """The objective that gives this model's loss and metrics, unless the run names another."""

    def make_decoder(self) -> Decoder | ParallelDecoder:
        """A new decoder, with which it generates its output for prompts.

        This default raises. A model that can generate overrides it.
        """
        raise UserError(
            f"This {type(self).__name__} can be trained and evaluated, but cannot decode."
        )

    def predict_examples(self, batch: Batch) -> Any:
        """A tensor or a dict of them, with a result for each example of a batch of arrays.

        This default raises. A model of arrays overrides it.
        """
        raise UserError("`predict` is for a Model of arrays. For text, call `sample`.")

    def as_token_model(self, purpose: str) -> "TokenModel":
        """This model as a model of text, for a caller that needs one. This default raises.

        `purpose` is what the caller wants to do, such as "use beam search", for the error message.
        """
        raise UserError(
            f"{type(self).__name__} reads images or other arrays, so it cannot {purpose}."
        )

    @property
    def shortest_row(self) -> int:
        """The least sequence length at which a forward pass creates all the model's variables.

        A small graph of that length is built to list them. It is 0 for a model that reads no text.
        """
        return 0


@dataclass(frozen=True, kw_only=True)
class TokenModel(Settings, BaseModel):
    """A model of text, which predicts a token or a class at each target.

    Attributes:
        max_length: The most tokens that it reads at once.
        label_smoothing: Applies in training only, as does `z_loss`.
        z_loss: The weight of the squared logarithm of the softmax's denominator.
    """

    takes_vocab_size = True

    vocab_size: Count
    max_length: Count
    label_smoothing: Rate = 0.0
    z_loss: NonNegative = 0.0

    @property
    @abstractmethod
    def example_format(self) -> TextExamples:
        """The format of this model's examples: how documents and pairs become rows of tokens."""
        ...

    @abstractmethod
    def target_logits(self, batch: Batch, random: RandomStream | None) -> tuple[LazyLogits, Report]:
        """The forward pass over packed rows: each target's logits, and what the layers report.

        A packed row holds several examples end to end. The report holds the layers' auxiliary
        losses and metrics. `random` is the source of dropout, and None outside training.
        """

    @property
    def depends_on_padding(self) -> bool:
        """Whether the result for an input depends on how far it is padded.

        If so, as when an expert's capacity follows the row's length, scoring and decoding always
        pad to `max_length`. By default, a stack that is its `encoder` decides.
        """
        return getattr(getattr(self, "encoder", None), "depends_on_padding", False)

    @property
    def reads_longer_rows(self) -> bool:
        """Whether it can be trained and evaluated on rows longer than `max_length`."""
        return False

    @property
    def shortest_row(self) -> int:
        """The least sequence length at which a forward pass creates all its variables: 1."""
        return 1

    def as_token_model(self, purpose: str) -> "TokenModel":
        """Itself, for a caller that needs a model of text.

        `purpose` is what the caller wants to do, which other models name in their error.
        """
        return self

    def _check_row_length(self, batch: Batch) -> None:
        """Refuses rows that are longer than it has positions for."""
        length = max(batch[name].shape[-1].size for name in batch.keys() & {"targets", "source"})
        if length > self.max_length and not self.reads_longer_rows:
            raise UserError(
                f"Rows of {length} tokens need more positions than {type(self).__name__}."
                f"max_length, which is {self.max_length}."
            )

    def predict_targets(self, batch: Batch, random: RandomStream | None = None) -> Predictions:
        """Runs the model on packed rows. With `random`, the source of dropout, as in training.

        The result holds the logits, targets and mask, from which an objective computes its loss. A
        packed row holds several examples end to end.
        """
        self._check_row_length(batch)
        logits, report = self.target_logits(batch, random)
        return Predictions(
            logits,
            batch["targets"],
            scored_tokens(batch),
            report,
            training=random is not None,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
        )
