"""Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

from dataclasses import KW_ONLY, dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.optim.base import Clock, Slots
from mtf_lib.system.settings import NonNegative, Rate, Settings


@dataclass(frozen=True)
class AdamW(Settings):
    """Adam. Weight decay applies to matrices, kernels and tables, and spares scales and biases.

    Attributes:
        beta1: The decay of the average of the gradients.
        beta2: The decay of the average of their squares.
        weight_decay: Each step takes this share of a matrix away, times the learning rate.
    """

    beta1: Rate = 0.9
    beta2: Rate = 0.999
    _: KW_ONLY
    epsilon: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0

    def _direction(self, first: tf.Tensor, second: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
        """Adam's bias-corrected `m / (sqrt(v) + epsilon)`, where m is `first` and v is `second`."""
        first *= 1 / (1 - self.beta1 ** (step + 1))
        second *= 1 / (1 - self.beta2 ** (step + 1))
        return first / (tf.sqrt(second) + self.epsilon)

    def change(
        self, weight: mtf.Tensor, gradient: mtf.Tensor, slots: Slots, clock: Clock
    ) -> mtf.Tensor:
        """What to subtract from `weight`: Adam's direction plus any decay, times the learning rate.

        It also updates the moving averages, in `slots`, of the gradient and of its square.
        """
        first = slots.average("first_moment", gradient, self.beta1)
        second = slots.average("second_moment", mtf.square(gradient), self.beta2)
        update = ops.elementwise(self._direction, first, second, clock.step)
        if clock.width_ratio != 1:
            update /= clock.width_ratio
        if self.weight_decay and slots.variable.is_matrix:
            update += weight * self.weight_decay
        return update * clock.learning_rate
