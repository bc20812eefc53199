"""Supervised fine-tuning."""

from dataclasses import dataclass
from typing import Any

from mtf_lib.data.examples.base import Examples
from mtf_lib.objectives.likelihood import Likelihood
from mtf_lib.system.errors import UserError


@dataclass(frozen=True)
class SFT(Likelihood):
    """The usual likelihood, with an optimizer and a rate that suit a pretrained model."""

    rate_times_width = 0.08

    def examples(self, model: Any) -> Examples:
        if not hasattr(model, "predict_targets"):
            raise UserError(
                f"SFT is for a model of tokens or classes, unlike {type(model).__name__}."
            )
        return super().examples(model)
