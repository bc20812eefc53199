"""Stochastic gradient descent."""

from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.optim.base import Clock, Slots
from mtf_lib.system.checks import check_number


@dataclass(frozen=True)
class SGD:
    """`velocity = momentum * velocity + gradient`, and a step of `learning_rate * velocity`."""

    momentum: float = 0.9

    def __post_init__(self) -> None:
        check_number("SGD.momentum", self.momentum, below=1)

    def change(
        self, weight: mtf.Tensor, gradient: mtf.Tensor, slots: Slots, clock: Clock
    ) -> mtf.Tensor:
        if self.momentum:
            gradient = slots.accumulate("velocity", gradient, self.momentum)
        return gradient * clock.learning_rate
