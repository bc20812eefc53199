"""Predicting numbers, by least squares or as the rates of counts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.random import RandomStream
from mtf_lib.interfaces.loss import Gathered, Loss, MaskedBatch, Mean
from mtf_lib.interfaces.objective import Frozen, Metrics, Objective
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import OneOf, Settings


def regression_figures(true: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """The root mean square error, R squared and Pearson's r.

    The last two are left out where a constant side leaves them undefined.
    """
    true = true.astype(np.float64)
    squared_error = float(np.mean(np.square(true - predicted)))
    figures = {"rmse": math.sqrt(squared_error)}
    if np.ptp(true):
        figures["r_squared"] = 1 - squared_error / float(np.var(true))
        if np.ptp(predicted):
            figures["pearson"] = float(np.corrcoef(true, predicted)[0, 1])
    return figures


@dataclass(frozen=True, kw_only=True)
class Regression(Settings, Objective):
    """For a model whose `predict_values(batch, random)` gives an `Output`, and the true values.

    Evaluation adds `rmse`, `r_squared` and `pearson`, each over all the values of the data.

    Attributes:
        loss: 'squared' is `(z - y) ** 2`. With 'poisson', z is the logarithm of a rate, and the
            loss is `exp(z) - y * z`.
    """

    loss: Annotated[str, OneOf("squared", "poisson")] = "squared"

    def _compare(
        self, model: Any, batch: MaskedBatch, random: RandomStream | None
    ) -> tuple[Loss, mtf.Tensor, mtf.Tensor]:
        """The loss, the predicted values and the true ones."""
        if not hasattr(model, "predict_values"):
            raise UserError(
                f"Regression needs `predict_values`, which {type(model).__name__} lacks."
            )
        output, true = model.predict_values(batch, random)
        # Where there is no target it may be a NaN, which would spoil the gradient.
        true = ops.select(batch.mask, true, 0)
        values = mtf.to_float(output.value)
        predicted = mtf.exp(values) if self.loss == "poisson" else values
        each = predicted - true * values if self.loss == "poisson" else mtf.square(values - true)
        return Loss(Mean.of(each, batch.mask), report=output.report), predicted, true

    def losses(
        self, model: Any, batch: MaskedBatch, random: RandomStream | None, frozen: Frozen
    ) -> Loss:
        """The mean over the batch's values."""
        return self._compare(model, batch, random)[0]

    def metrics(self, model: Any, batch: MaskedBatch, frozen: Frozen) -> Metrics:
        """The loss, and every predicted and true value."""
        loss, predicted, true = self._compare(model, batch, None)
        mask = mtf.greater(mtf.broadcast(mtf.to_int32(batch.mask), true.shape), 0)
        predicted = mtf.transpose(predicted, true.shape)
        return {
            "loss": loss.mean,
            "predicted": Gathered(predicted, mask),
            "true": Gathered(true, mask),
        }

    def derived_metrics(self, model: Any, means: Mapping[str, Any]) -> Mapping[str, float]:
        """The figures of regression, from all the values of the data."""
        return regression_figures(means["true"], means["predicted"]) if len(means["true"]) else {}
