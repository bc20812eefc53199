"""YellowFin (Zhang and Mitliagkas, 2019): momentum SGD that tunes its own rate and momentum."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.optim.base import Clock, Optimizer, Slots
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Rate, Settings, Whole

MAX_WINDOW = 2**16
_TINY = 1e-20
# The gradient's variance is a difference, which at first is only rounding error.
_LEAST_RELATIVE_VARIANCE = 1e-6


def cubic_root(p: tf.Tensor) -> tf.Tensor:
    """The one real x for which `p * x = (1 - x) ** 3`, given a positive p."""
    return 1 - 2 * tf.sqrt(p / 3) * tf.sinh(tf.asinh(1.5 * tf.sqrt(3 / p)) / 3)


def _squared_norm(tensors: Sequence[mtf.Tensor]) -> mtf.Tensor:
    return mtf.add_n([mtf.reduce_sum(mtf.square(x)) for x in tensors])


@dataclass(frozen=True)
class _Momentum:
    """Polyak's momentum, with this step's tuned scalars."""

    momentum: mtf.Tensor
    rate: mtf.Tensor

    def change(
        self, weight: mtf.Tensor, gradient: mtf.Tensor, slots: Slots, clock: Clock
    ) -> mtf.Tensor:
        """The last change times the momentum, plus the gradient times the rate."""
        return slots.accumulate(
            "change", gradient * (self.rate * clock.learning_rate), self.momentum
        )


@dataclass(frozen=True)
class YellowFin(Settings):
    """The schedule multiplies the rate that it finds, so that should rise from 0 to about 1.

    Attributes:
        decay: That of its moving averages.
        window: The curvature's range is that of the gradient's squared norm over this many steps.
    """

    decay: Rate = 0.999
    window: Annotated[int, Whole(most=MAX_WINDOW)] = 20

    def _recent(self, square: mtf.Tensor, shared: Slots, step: mtf.Tensor) -> mtf.Tensor:
        """The last `window` squared norms. Until there are that many, the latest fills the rest."""
        window = mtf.Dimension("_window", self.window)
        stored = shared.get("recent", mtf.broadcast(square, [window]))
        slot = mtf.to_float(ops.indices(square.mesh, window))
        stored = ops.select(mtf.not_equal(slot, mtf.mod(step, self.window)), stored, square)
        shared.set("recent", stored)
        return ops.select(mtf.greater(stored, 0), stored, square)

    def tuned(
        self, gradients: Sequence[tuple[mtf.Tensor, Slots]], shared: Slots, clock: Clock
    ) -> Optimizer:
        """Momentum SGD, with the settings that are best for a noisy quadratic like this loss."""
        weight_so_far = shared.average("weight", mtf.ones_like(clock.step), self.decay)

        def average(name: str, x: mtf.Tensor, slots: Slots = shared) -> mtf.Tensor:
            return slots.average(name, x, self.decay) / weight_so_far

        square = _squared_norm([gradient for gradient, _ in gradients]) + _TINY
        recent = self._recent(square, shared, clock.step)
        least = average("least_curvature", mtf.reduce_min(recent))
        most = average("most_curvature", mtf.reduce_max(recent))
        mean_square = average("squared_norm", square)
        means = [average("gradient", gradient, slots) for gradient, slots in gradients]
        variance = mtf.maximum(
            mean_square - _squared_norm(means), mean_square * _LEAST_RELATIVE_VARIANCE
        )
        distance = average("distance", average("norm", mtf.sqrt(square)) / mean_square)

        root = ops.elementwise(cubic_root, mtf.square(distance * least) / (variance * 2) + _TINY)
        spread = mtf.sqrt(most / least)
        root = mtf.maximum(root, (spread - 1) / (spread + 1))
        return _Momentum(mtf.square(root), mtf.square(1 - root) / least)

    def change(
        self, weight: mtf.Tensor, gradient: mtf.Tensor, slots: Slots, clock: Clock
    ) -> mtf.Tensor:
        """Is reached only from within another optimizer, which shows it one weight at a time."""
        raise UserError("YellowFin reads all the gradients together, so make it Update.optimizer.")
