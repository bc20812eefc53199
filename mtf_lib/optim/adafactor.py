"""Adafactor (Shazeer and Stern, 2018)."""

from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.optim.base import Clock, Slots, own_dims
from mtf_lib.system.settings import Count, NonNegative, Rate, Settings


def _rms(x: mtf.Tensor) -> mtf.Tensor:
    """The root mean square of `x`: a scalar, or one per layer if `x` stacks several layers."""
    return mtf.sqrt(mtf.reduce_mean(mtf.square(x), output_shape=x.shape - own_dims(x)))


@dataclass(frozen=True, kw_only=True)
class Adafactor(Settings):
    """An optimizer like Adam that keeps a matrix's second moments as a row and a column.

    Attributes:
        decay_exponent: Second moments decay by `1 - (step + 1) ** -decay_exponent`.
        beta2: If set, they decay as Adam's do instead.
        momentum: The decay of an average of the updates. With 0 none is kept.
        scale_by_weight: Multiply the learning rate by the weight's root mean square.
        clipping_threshold: The largest root mean square of an update. None for no limit.
        min_factored_size: A weight is factored if its two largest dimensions reach this.
        gradient_epsilon: Added to each squared gradient.
        weight_epsilon: The least size of a weight by which an update is scaled.
    """

    decay_exponent: NonNegative = 0.8
    beta2: Rate | None = None
    momentum: Rate | None = 0.0
    scale_by_weight: bool = True
    clipping_threshold: NonNegative | None = 1.0
    min_factored_size: Count = 128
    gradient_epsilon: NonNegative = 1e-30
    weight_epsilon: NonNegative = 1e-3

    def _decay(self, step: tf.Tensor) -> tf.Tensor:
        """The share of the old second moments that is kept at a step."""
        if self.beta2 is None:
            return 1 - (step + 1) ** -self.decay_exponent
        return self.beta2 * (1 - self.beta2**step) / (1 - self.beta2 ** (step + 1))

    def change(
        self, weight: mtf.Tensor, gradient: mtf.Tensor, slots: Slots, clock: Clock
    ) -> mtf.Tensor:
        """The Adafactor update to subtract from `weight`: the gradient over its running RMS.

        `slots` holds the optimizer's state, where a large matrix's second moments are factored into
        row and column means. `clock` has the step and the learning rate. Update clipping, scaling
        by the weight's RMS and momentum follow, as the settings ask.
        """
        decay = ops.elementwise(self._decay, clock.step)
        square = mtf.square(gradient)
        epsilon = self.gradient_epsilon
        largest = sorted(own_dims(weight), key=lambda dim: -dim.size)[:2]
        if len(largest) == 2 and largest[1].size >= self.min_factored_size:
            longer, shorter = largest
            row_square = mtf.reduce_mean(square, reduced_dim=longer) + epsilon
            row = slots.average("row", row_square, decay)
            column_square = mtf.reduce_mean(square, reduced_dim=shorter) + epsilon
            column = slots.average("column", column_square, decay)
            relative_row = row / mtf.reduce_mean(row, reduced_dim=shorter)
            update = gradient * mtf.rsqrt(relative_row) * mtf.rsqrt(column)
        else:
            update = gradient * mtf.rsqrt(slots.average("second_moment", square + epsilon, decay))

        rate = clock.learning_rate
        if clock.width_ratio != 1:
            # A weight's own size falls as the square root of the width already.
            rate /= clock.width_ratio ** (0.5 if self.scale_by_weight else 1)
        if self.clipping_threshold:
            rate /= mtf.maximum(_rms(update) / self.clipping_threshold, 1.0)
        if self.scale_by_weight:
            rate *= mtf.maximum(_rms(weight), self.weight_epsilon)
        update *= rate
        return slots.average("momentum", update, self.momentum) if self.momentum else update
