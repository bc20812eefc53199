"""What all optimizers share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.stacking import LAYERS
from mtf_lib.core.variables import Constant, name_of, scope, untrained

# Every optimizer's state has this prefix in a checkpoint.
STATE_SCOPE = "optimizer"


def is_optimizer_state(name: str) -> bool:
    return name.startswith(f"{STATE_SCOPE}/")


def own_dims(weight: mtf.Tensor) -> list[mtf.Dimension]:
    """Without the one along which a loop stacks its layers' weights. Each is updated by itself."""
    return [dim for dim in weight.shape if dim.name != LAYERS]


def is_matrix(name: str, dims: Sequence[mtf.Dimension]) -> bool:
    """Not a scale or a bias. The bias of a projection into heads has several dimensions too."""
    return len(dims) > 1 and not name.endswith("_bias")


@dataclass(frozen=True)
class Clock:
    """Float32 scalars: the number of updates before this one, and this one's learning rate."""

    step: mtf.Tensor
    learning_rate: mtf.Tensor


class Slots:
    """One weight's optimizer state. A slot starts at zero, and is split as its dimensions are."""

    def __init__(self, weight: mtf.Variable) -> None:
        self._weight = weight
        self.updates: dict[str, mtf.Tensor] = {}

    def accumulate(self, name: str, term: mtf.Tensor, decay: mtf.Tensor | float) -> mtf.Tensor:
        """Sets the slot to `decay * slot + term`, and returns that."""
        with scope(f"{STATE_SCOPE}/{self._weight.name}"):
            old = untrained(term.mesh, name, term.shape.dims, Constant(0))
        self.updates[name_of(old)] = new = old * decay + term
        return new

    def average(self, name: str, value: mtf.Tensor, decay: mtf.Tensor | float) -> mtf.Tensor:
        return self.accumulate(name, value * (-decay + 1), decay)


class Optimizer(Protocol):
    def change(
        self, weight: mtf.Tensor, gradient: mtf.Tensor, slots: Slots, clock: Clock
    ) -> mtf.Tensor:
        """What to subtract from `weight`."""


def global_norm(gradients: Mapping[mtf.Variable, mtf.Tensor]) -> mtf.Tensor:
    # Sums that are split alike are added before they are all-reduced, so sort them together.
    placement = next(iter(gradients)).graph.placement
    squares: dict[object, list[mtf.Tensor]] = {}
    for gradient in gradients.values():
        axes = tuple(filter(None, placement.split(gradient.shape)))
        squares.setdefault(axes, []).append(mtf.reduce_sum(mtf.square(gradient)))
    return mtf.sqrt(mtf.add_n([mtf.add_n(alike) for alike in squares.values()]))


def clip(
    gradients: Mapping[mtf.Variable, mtf.Tensor], norm: mtf.Tensor, limit: float
) -> dict[mtf.Variable, mtf.Tensor]:
    """Scales all gradients together, so that their global `norm` is at most `limit`."""
    factor = mtf.reciprocal(mtf.maximum(norm / limit, 1.0))
    return {weight: gradient * factor for weight, gradient in gradients.items()}


def apply_gradients(
    optimizer: Optimizer, gradients: Mapping[mtf.Variable, mtf.Tensor], clock: Clock
) -> dict[str, mtf.Tensor]:
    """New values for the weights and for the optimizer's state."""
    updates = {}
    for weight, gradient in gradients.items():
        slots = Slots(weight)
        updates[weight.name] = weight.value - optimizer.change(weight.value, gradient, slots, clock)
        updates.update(slots.updates)
    return updates
