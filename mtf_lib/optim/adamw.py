"""Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

from dataclasses import KW_ONLY, dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.variables import name_of
from mtf_lib.optim.base import Clock, Slots, is_matrix, own_dims
from mtf_lib.system.checks import check_number


@dataclass(frozen=True)
class AdamW:
    """Weight decay applies to matrices, kernels and tables, and spares scales and biases."""

    beta1: float = 0.9
    beta2: float = 0.999
    _: KW_ONLY
    epsilon: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        check_number("AdamW.beta1", self.beta1, below=1)
        check_number("AdamW.beta2", self.beta2, below=1)
        check_number("AdamW.epsilon", self.epsilon)
        check_number("AdamW.weight_decay", self.weight_decay)

    def _direction(self, first: tf.Tensor, second: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
        first *= 1 / (1 - self.beta1 ** (step + 1))
        second *= 1 / (1 - self.beta2 ** (step + 1))
        return first / (tf.sqrt(second) + self.epsilon)

    def change(
        self, weight: mtf.Tensor, gradient: mtf.Tensor, slots: Slots, clock: Clock
    ) -> mtf.Tensor:
        first = slots.average("first_moment", gradient, self.beta1)
        second = slots.average("second_moment", mtf.square(gradient), self.beta2)
        update = ops.elementwise(self._direction, first, second, clock.step)
        if self.weight_decay and is_matrix(name_of(weight), own_dims(weight)):
            update += weight * self.weight_decay
        return update * clock.learning_rate
