"""Supervised fine-tuning."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mtf_lib.core.random import RandomStream
from mtf_lib.data.examples.base import Examples
from mtf_lib.interfaces.loss import Loss, MaskedBatch
from mtf_lib.interfaces.objective import Frozen, Metrics
from mtf_lib.objectives.likelihood import Likelihood
from mtf_lib.system.errors import UserError


@dataclass(frozen=True)
class SFT(Likelihood):
    """The model's usual loss, with an optimizer and a rate that suit a pretrained model."""

    rate_times_width = 0.08

    def examples(self, model: Any) -> Examples:
        if not hasattr(model, "predict_targets") or model.default_objective().compares_rows:
            raise UserError(
                f"SFT is for a model of tokens or classes, unlike {type(model).__name__}."
            )
        return super().examples(model)

    def losses(
        self, model: Any, batch: MaskedBatch, random: RandomStream | None, frozen: Frozen
    ) -> Loss:
        return model.default_objective().losses(model, batch, random, frozen)

    def metrics(self, model: Any, batch: MaskedBatch, frozen: Frozen) -> Metrics:
        return model.default_objective().metrics(model, batch, frozen)

    def derived_metrics(self, model: Any, means: Mapping[str, Any]) -> Mapping[str, float]:
        return model.default_objective().derived_metrics(model, means)
