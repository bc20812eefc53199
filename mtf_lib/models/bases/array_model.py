"""A user's model of arrays, such as a classifier."""

from collections.abc import Mapping
from typing import Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.microbatches import Batch
from mtf_lib.data.examples.arrays import ArrayExamples
from mtf_lib.data.features import declared_features
from mtf_lib.interfaces.model import BaseModel
from mtf_lib.interfaces.objective import Objective
from mtf_lib.layers.context import Report
from mtf_lib.objectives.own_loss import OwnLoss
from mtf_lib.system.errors import UserError


class Model(BaseModel):
    """The base of a model of arrays. Write `inputs` and `loss`, and `predict` to use it afterwards.

    One that is trained by an `Objective` of its own needs no `loss`.

    Attributes:
        inputs: The shape and type of each array of one example, such as
            `{"image": ("rows:8,columns:8", "float32"), "label": ("", "int32")}`. In a batch, each
            has the dimension `batch` in front. A `range` after the type refuses other numbers.
    """

    may_skip_variables = True

    inputs: Mapping[str, tuple[Any, ...]]

    def loss(self, batch: Batch, training: bool) -> mtf.Tensor | Mapping[str, mtf.Tensor]:
        """Each example's loss, or a dict of that, as "loss", and of other figures to average.

        If training is to minimize something other than the loss that it logs, that is "objective".
        """
        raise UserError(
            f"{type(self).__name__} has no method `loss`. Write one, or give the run an objective."
        )

    def loss_and_report(self, batch: Batch, training: bool) -> tuple[Any, Report]:
        """What `loss` gives, and what the layers report. Override it if they do, as experts do.

        The report holds auxiliary losses and metrics, such as a mixture of experts' balance loss.
        By default it is empty.
        """
        return self.loss(batch, training), Report()

    def predict(self, batch: Batch) -> mtf.Tensor | Mapping[str, mtf.Tensor]:
        """Results for each example. It needs only the arrays that it takes from `batch`."""
        raise UserError(f"{type(self).__name__} has no method `predict`.")

    def predict_examples(self, batch: Batch) -> Any:
        """What the subclass's `predict` gives for a batch: a result for each example."""
        return self.predict(batch)

    @property
    def example_format(self) -> ArrayExamples:
        """The format of this model's examples: the arrays that its attribute `inputs` declares."""
        name = type(self).__name__
        inputs = getattr(self, "inputs", None)
        if not (isinstance(inputs, Mapping) and inputs):
            raise UserError(
                f"{name} needs the attribute `inputs`, "
                """such as {"x": ("pixels:64", "float32")}."""
            )
        return ArrayExamples(declared_features(f"{name}.inputs", inputs))

    def default_objective(self) -> Objective:
        """Unless the run names another objective, it minimizes its own `loss`."""
        return OwnLoss()
