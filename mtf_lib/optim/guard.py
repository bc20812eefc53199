"""Skipping an update whose gradient is non-finite or spikes."""

from collections.abc import Mapping
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.optim.base import STATE_SCOPE, state_variable
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import NonNegative, Settings

_DECAY = 0.95
_AVERAGE_NORM = "usual_gradient_norm"
# The variable that holds the recent average of the gradient's norm.
AVERAGE_NORM_VARIABLE = f"{STATE_SCOPE}/{_AVERAGE_NORM}"


@dataclass(frozen=True)
class SkipSteps(Settings):
    """Passes over a bad step, which uses up its batch and its number, and changes nothing else.

    Attributes:
        spike_factor: Also skip if the gradient's norm is this many times its recent average.
    """

    spike_factor: NonNegative | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.spike_factor is not None and self.spike_factor <= 1:
            raise UserError(f"SkipSteps.spike_factor must be above 1, not {self.spike_factor}.")

    def __call__(
        self, updates: Mapping[str, mtf.Tensor], loss: mtf.Tensor, norm: mtf.Tensor
    ) -> tuple[mtf.Tensor, dict[str, mtf.Tensor]]:
        """Cancels a step's updates if the loss or gradient `norm` is not finite, or `norm` spikes.

        `updates` maps variable names to new values. Returns a boolean scalar, true if skipped, and
        the updates to apply: the old values if skipped, plus the norm's moving average if
        `spike_factor` is set.
        """
        old = {variable.name: variable.value for variable in norm.graph.all_variables}
        taken = finite = ops.elementwise(tf.math.is_finite, loss + norm, dtype=tf.bool)
        state = {}
        if self.spike_factor:
            average = state_variable(norm.mesh, _AVERAGE_NORM, [])
            has_average = mtf.greater(average, 0)
            limit = ops.select(has_average, average * self.spike_factor, norm)
            taken = mtf.logical_and(finite, mtf.less_equal(norm, limit))
            # A spike counts up to the limit, so that a lasting rise is soon accepted.
            moved = average * _DECAY + mtf.minimum(norm, limit) * (1 - _DECAY)
            moved = ops.select(has_average, moved, norm)
            state[AVERAGE_NORM_VARIABLE] = ops.select(finite, moved, average)
        kept = {name: ops.select(taken, new, old[name]) for name, new in updates.items()}
        return mtf.logical_not(taken), kept | state
