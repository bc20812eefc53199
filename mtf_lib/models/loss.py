"""What a model reports about a batch."""

from dataclasses import dataclass

from mtf_lib.core.compat import mtf
from mtf_lib.layers.context import Report


@dataclass(frozen=True)
class Loss:
    """Three scalars, and what the layers have reported.

    Attributes:
        objective: What training minimizes: a mean over real tokens, with any auxiliary terms.
        nats: The summed negative log-probability of the real tokens.
        tokens: How many there are.
    """

    objective: mtf.Tensor
    nats: mtf.Tensor
    tokens: mtf.Tensor
    report: Report = Report()
