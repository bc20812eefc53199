"""A classifier's logits as probabilities of named classes."""

from collections.abc import Sequence

import numpy as np


def probabilities(logits: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    """The softmax of one example's `logits`, by the `names` of the classes, the likeliest first."""
    weights = np.exp(logits.astype(np.float64) - logits.max())
    order = np.argsort(-logits, kind="stable")
    return {names[number]: float(weights[number] / weights.sum()) for number in order}
