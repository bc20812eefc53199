"""Measuring, clipping and applying the gradients of all weights together."""

from collections.abc import Mapping
from dataclasses import replace

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import stacking
from mtf_lib.optim.base import Clock, Optimizer, Slots, TunesItself
from mtf_lib.optim.by_pattern import ByPattern
from mtf_lib.system.own_settings import parts_of

Gradients = Mapping[mtf.Variable, mtf.Tensor]


def global_norm(gradients: Gradients) -> mtf.Tensor:
    """The square root of the sum of the squares of all the gradients."""
    # Sums that are split alike are added before they are all-reduced, so sort them together.
    placement = next(iter(gradients)).graph.placement
    squares: dict[object, list[mtf.Tensor]] = {}
    for gradient in gradients.values():
        axes = tuple(filter(None, placement.split(gradient.shape)))
        squares.setdefault(axes, []).append(mtf.reduce_sum(mtf.square(gradient)))
    return mtf.sqrt(mtf.add_n([mtf.add_n(alike) for alike in squares.values()]))


def clip(gradients: Gradients, norm: mtf.Tensor, limit: float) -> Gradients:
    """Scales all gradients together, so that their global `norm` is at most `limit`."""
    factor = mtf.reciprocal(mtf.maximum(norm / limit, 1.0))
    return {weight: gradient * factor for weight, gradient in gradients.items()}


def apply_gradients(
    optimizer: Optimizer, gradients: Gradients, clock: Clock
) -> dict[str, mtf.Tensor]:
    """New values for the weights and for the optimizer's state, by the names of the variables."""
    graph = clock.step.graph
    if isinstance(optimizer, ByPattern):
        stacks = (stacking.members(weight.name) for weight in graph.trainable_variables)
        optimizer.check_patterns([name for members in stacks for name in members])
    # The update of one weight can stand for another's, unless their names decide something.
    goes_by_name = any(getattr(x, "goes_by_name", False) for x in parts_of(optimizer))
    slots_of = {weight: Slots(graph.described(weight)) for weight in gradients}
    updates = {}
    if isinstance(optimizer, TunesItself):
        first = next(iter(slots_of.values())).variable
        shared = Slots(replace(first, name=type(optimizer).__name__))
        optimizer = optimizer.tuned(
            [(dx, slots_of[x]) for x, dx in gradients.items()], shared, clock
        )
        updates.update(shared.updates)
    for weight, gradient in gradients.items():
        slots = slots_of[weight]
        variable = slots.variable
        is_hidden = variable.use == "matrix" and variable.is_matrix
        its_clock = clock if is_hidden else replace(clock, width_ratio=1.0)
        kind = weight.name if goes_by_name else (variable.use, variable.inputs)
        with graph.routine(optimizer, kind):
            change = optimizer.change(weight.value, gradient, slots, its_clock)
            updates[weight.name] = weight.value - change
        updates.update(slots.updates)
    return updates
