"""Supervised fine-tuning."""

from dataclasses import dataclass

from mtf_lib.objectives.likelihood import Likelihood


@dataclass(frozen=True)
class SFT(Likelihood):
    """The usual likelihood, with an optimizer and a rate that suit a pretrained model."""

    rate_times_width = 0.08
