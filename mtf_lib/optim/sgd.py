"""Stochastic gradient descent."""

from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.optim.base import Clock, Slots
from mtf_lib.system.settings import NonNegative, Rate, Settings


@dataclass(frozen=True)
class SGD(Settings):
    """`velocity = momentum * velocity + gradient`, and a step of `learning_rate * velocity`.

    Attributes:
        momentum: The decay of the sum of the gradients. With 0 none is kept.
        weight_decay: This times a matrix is first added to its gradient.
    """

    momentum: Rate = 0.9
    weight_decay: NonNegative = 0.0

    def change(
        self, weight: mtf.Tensor, gradient: mtf.Tensor, slots: Slots, clock: Clock
    ) -> mtf.Tensor:
        """What to subtract from `weight`: the learning rate times its gradient, or its velocity."""
        if self.weight_decay and slots.variable.is_matrix:
            gradient += weight * self.weight_decay
        if self.momentum:
            gradient = slots.accumulate("velocity", gradient, self.momentum)
        return gradient * clock.learning_rate
