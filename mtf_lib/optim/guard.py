"""Skipping an update whose gradient is non-finite or spikes."""

from collections.abc import Mapping
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.variables import Constant, untrained
from mtf_lib.optim.base import STATE_SCOPE
from mtf_lib.system.checks import check_number
from mtf_lib.system.errors import UserError

_DECAY = 0.95
USUAL_NORM = f"{STATE_SCOPE}/usual_gradient_norm"


@dataclass(frozen=True)
class SkipSteps:
    """A skipped step uses up its batch and its number, and changes nothing else.

    Attributes:
        spike_factor: Also skip if the gradient's norm is this many times its recent average.
    """

    spike_factor: float | None = None

    def __post_init__(self) -> None:
        check_number("SkipSteps.spike_factor", self.spike_factor or 0)
        if self.spike_factor is not None and self.spike_factor <= 1:
            raise UserError(f"SkipSteps.spike_factor must be above 1, not {self.spike_factor}.")

    def __call__(
        self, updates: Mapping[str, mtf.Tensor], loss: mtf.Tensor, norm: mtf.Tensor
    ) -> tuple[mtf.Tensor, dict[str, mtf.Tensor]]:
        """Whether the step is skipped, and the updates that remain."""
        old = {variable.name: variable.value for variable in norm.graph.all_variables}
        taken = finite = ops.elementwise(tf.math.is_finite, loss + norm, dtype=tf.bool)
        state = {}
        if self.spike_factor:
            usual = untrained(norm.mesh, USUAL_NORM, [], Constant(0))
            known = mtf.greater(usual, 0)
            limit = ops.select(known, usual * self.spike_factor, norm)
            taken = mtf.logical_and(finite, mtf.less_equal(norm, limit))
            # A spike counts up to the limit, so that a lasting rise is soon accepted.
            moved = usual * _DECAY + mtf.minimum(norm, limit) * (1 - _DECAY)
            state[USUAL_NORM] = ops.select(finite, ops.select(known, moved, norm), usual)
        kept = {name: ops.select(taken, new, old[name]) for name, new in updates.items()}
        return mtf.logical_not(taken), kept | state
