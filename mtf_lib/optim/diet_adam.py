"""Tensor2Tensor's Diet Adam: factored second moments, and weights of 16 bits."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops, stacking
from mtf_lib.core.stages import LayerFunction
from mtf_lib.core.variable import Variable
from mtf_lib.optim.adafactor import Adafactor
from mtf_lib.optim.base import Clock, Slots, own_dims
from mtf_lib.system.settings import Positive, Rate, Settings

_LEVELS = 2**15 - 1


def _uniform_like(weight: mtf.Tensor, variable: Variable) -> mtf.Tensor:
    """This step's noise for a weight. A layer in a stack gets what it would by itself."""

    def of_one_layer() -> list[mtf.Tensor]:
        return [weight.graph.random.uniform(f"{variable.name}/rounding", own_dims(weight))]

    if not stacking.is_stack(variable.name):
        return of_one_layer()[0]
    return LayerFunction.trace(weight.mesh, weight.shape[0], of_one_layer).for_each_layer()[0]


@dataclass(frozen=True)
class DietAdam(Settings):
    """Adam without momentum, after which each weight is rounded at random to one of 65,535 values.

    A matrix's state is a row and a column. The weights are still held as float32.

    Attributes:
        beta2: The decay of the average of the squared gradients.
        limit: The values are evenly spaced from minus this to plus this.
    """

    goes_by_name: ClassVar[bool] = True

    beta2: Rate = 0.98
    _: KW_ONLY
    limit: Positive = 10.0

    def _rounded(self, x: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        """`x` rounded up or down, with the chances that make its mean `x`."""
        spacing = self.limit / _LEVELS
        below = tf.floor(x / spacing)
        level = below + tf.cast(noise < x / spacing - below, x.dtype)
        return tf.clip_by_value(level, -_LEVELS, _LEVELS) * spacing

    def change(
        self, weight: mtf.Tensor, gradient: mtf.Tensor, slots: Slots, clock: Clock
    ) -> mtf.Tensor:
        """What to subtract from `weight`, to reach its rounded new value."""
        adam = Adafactor(
            beta2=self.beta2, scale_by_weight=False, clipping_threshold=None, min_factored_size=2
        )
        exact = weight - adam.change(weight, gradient, slots, clock)
        return weight - ops.elementwise(self._rounded, exact, _uniform_like(weight, slots.variable))
