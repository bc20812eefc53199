"""The loss that a model of arrays computes itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mtf_lib.core.random import RandomStream
from mtf_lib.interfaces.loss import Distinct, Loss, MaskedBatch, Mean
from mtf_lib.interfaces.objective import Frozen, Objective
from mtf_lib.interfaces.per_example import for_each_example
from mtf_lib.layers.context import Report
from mtf_lib.system.errors import UserError

if TYPE_CHECKING:
    from mtf_lib.models.bases.array_model import Model


def _means(model: "Model", batch: MaskedBatch, training: bool) -> tuple[dict[str, Any], Report]:
    """The average of each figure that the model's `loss` gives, and what its layers report."""
    result, report = model.loss_and_report(batch, training)
    named = result if isinstance(result, Mapping) else {"loss": result}
    counts = {name: x for name, x in named.items() if isinstance(x, Distinct)}
    averaged = {name: x for name, x in named.items() if name not in counts}
    figures = for_each_example(model, "loss", averaged, lone_name="loss")
    if "loss" not in figures:
        raise UserError(f"{type(model).__name__}.loss gives {list(figures)}, but no 'loss'.")
    means = {name: Mean.of(values, batch.mask) for name, values in figures.items()}
    return {**means, **counts}, report


@dataclass(frozen=True)
class OwnLoss(Objective):
    """Minimizes the mean over the examples of what `Model.loss` gives as 'objective', or 'loss'."""

    def losses(
        self, model: "Model", batch: MaskedBatch, random: RandomStream | None, frozen: Frozen
    ) -> Loss:
        """The batch's mean of each figure that `Model.loss` gives.

        'objective' is minimized if there is one, and else 'loss'. The others are only logged.
        `random` is None in evaluation. `frozen` holds other runs' models, such as a teacher, and is
        not needed here.
        """
        means, report = _means(model, batch, training=random is not None)
        loss = means.pop("loss")
        minimized = means.pop("objective", loss).value
        return Loss(loss, metrics=means, minimized=minimized, report=report)

    def metrics(self, model: "Model", batch: MaskedBatch, frozen: Frozen) -> Mapping[str, Mean]:
        """The batch's mean of each figure that `Model.loss` gives outside training.

        `frozen` holds other runs' models, such as a teacher, and is not needed here.
        """
        means, _ = _means(model, batch, training=False)
        return means
