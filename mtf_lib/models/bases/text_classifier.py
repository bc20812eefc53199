"""The base of the models that give a text one class."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import scope
from mtf_lib.data.examples.labels import LabelExamples, LoneLabelExamples
from mtf_lib.interfaces.decoder import ParallelDecoder
from mtf_lib.interfaces.objective import Objective
from mtf_lib.layers.context import Context, Report
from mtf_lib.layers.linear import linear
from mtf_lib.layers.logits import LazyLogits
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.models.bases.labeller import Labeller
from mtf_lib.models.bases.row_model import RowModel
from mtf_lib.objectives.classification import Classification
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError

MAX_CLASSES = 2**16 - 1


def check_classes(setting: str, classes: Any) -> None:
    """Refuses a value of `setting` that is not a list of two or more different names."""
    is_list = isinstance(classes, list | tuple)
    if not (is_list and 1 < len(set(map(str, classes))) == len(classes)):
        raise UserError(
            f"{setting} takes two or more different names, such as ['no', 'yes'], not {classes!r}."
        )
    check_count(f"The number of {setting}", len(classes), 0, MAX_CLASSES)


def class_logits(hidden: mtf.Tensor, count: int) -> mtf.Tensor:
    """A classifier's last layer, from [..., features] to [..., labels]."""
    labels = mtf.Dimension("labels", count)
    with hidden.graph.declaring(is_head=True, gives_logits=True):
        return linear(hidden, "labels", [hidden.shape[-1]], [labels], use_bias=True)


@dataclass(frozen=True, kw_only=True)
class TextClassifier(RowModel):
    """The base of a classifier of your own. Write `represent`.

    A row holds one text, with padding before or after it. Dropout and a linear map follow.

    Attributes:
        classes: The labels that it chooses among.
    """

    classes: Sequence[str | int] = ("0", "1")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_classes(f"{type(self).__name__}.classes", self.classes)

    @abstractmethod
    def represent(self, ids: mtf.Tensor, forward: Pass) -> mtf.Tensor:
        """From the texts, [batch, length], to [batch, features]."""

    @property
    def example_format(self) -> LabelExamples:
        """It reads pairs of a text and its class, one to a row."""
        return LoneLabelExamples(tuple(map(str, self.classes)), "sequence", type(self).__name__)

    def default_objective(self) -> Objective:
        """It minimizes the labels' cross-entropy, and evaluation also gives F1."""
        return Classification()

    def target_logits(self, batch: Batch, random: RandomStream | None) -> tuple[LazyLogits, Report]:
        """A text's logits at each of its tokens, and what the layers report."""
        ids = batch["inputs"]
        forward = Pass(Context.of_rows(batch["segment"], batch["position"], random, causal=False))
        features = self.represent(ids, forward)
        with scope("head"):
            features = forward.context.dropout(features, self.dropout_rate)
        logits = class_logits(features, len(self.classes))
        at_each_token = mtf.broadcast(logits, ids.shape + logits.shape[-1])
        return LazyLogits(at_each_token, len(self.classes)), forward.report

    def make_decoder(self) -> ParallelDecoder:
        """A decoder that gives the likeliest class in one pass."""
        return Labeller(self)
