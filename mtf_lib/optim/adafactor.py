"""Adafactor (Shazeer and Stern, 2018)."""

from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.optim.base import Clock, Slots, own_dims
from mtf_lib.system.checks import check_count, check_number, check_switches


def _rms(x: mtf.Tensor) -> mtf.Tensor:
    return mtf.sqrt(mtf.reduce_mean(mtf.square(x), output_shape=x.shape - own_dims(x)))


@dataclass(frozen=True, kw_only=True)
class Adafactor:
    """Keeps a matrix's second moments as a row and a column.

    Attributes:
        decay_exponent: Second moments decay by `1 - (step + 1) ** -decay_exponent`.
        beta2: If set, they decay as Adam's do instead.
        scale_by_weight: Multiply the learning rate by the weight's root mean square.
        clipping_threshold: The largest root mean square of an update. None for no limit.
        min_factored_size: A weight is factored if its two largest dimensions reach this.
    """

    decay_exponent: float = 0.8
    beta2: float | None = None
    momentum: float = 0.0
    scale_by_weight: bool = True
    clipping_threshold: float | None = 1.0
    min_factored_size: int = 128
    gradient_epsilon: float = 1e-30
    weight_epsilon: float = 1e-3

    def __post_init__(self) -> None:
        check_switches(self)
        check_number("Adafactor.beta2", self.beta2 or 0, below=1)
        check_number("Adafactor.momentum", self.momentum or 0, below=1)
        check_number("Adafactor.clipping_threshold", self.clipping_threshold or 0)
        for setting in "decay_exponent", "gradient_epsilon", "weight_epsilon":
            check_number(f"Adafactor.{setting}", getattr(self, setting))
        check_count("Adafactor.min_factored_size", self.min_factored_size)

    def _decay(self, step: tf.Tensor) -> tf.Tensor:
        if self.beta2 is None:
            return 1 - (step + 1) ** -self.decay_exponent
        return self.beta2 * (1 - self.beta2**step) / (1 - self.beta2 ** (step + 1))

    def change(
        self, weight: mtf.Tensor, gradient: mtf.Tensor, slots: Slots, clock: Clock
    ) -> mtf.Tensor:
        decay = ops.elementwise(self._decay, clock.step)
        square, epsilon = mtf.square(gradient), self.gradient_epsilon
        largest = sorted(own_dims(weight), key=lambda dim: -dim.size)[:2]
        if len(largest) == 2 and largest[1].size >= self.min_factored_size:
            row, column = (
                slots.average(name, mtf.reduce_mean(square, reduced_dim=dim) + epsilon, decay)
                for name, dim in zip(("row", "column"), largest, strict=True)
            )
            relative_row = row / mtf.reduce_mean(row, reduced_dim=largest[1])
            update = gradient * mtf.rsqrt(relative_row) * mtf.rsqrt(column)
        else:
            update = gradient * mtf.rsqrt(slots.average("second_moment", square + epsilon, decay))

        rate = clock.learning_rate
        if self.clipping_threshold:
            rate /= mtf.maximum(_rms(update) / self.clipping_threshold, 1.0)
        if self.scale_by_weight:
            rate *= mtf.maximum(_rms(weight), self.weight_epsilon)
        update *= rate
        return slots.average("momentum", update, self.momentum) if self.momentum else update
