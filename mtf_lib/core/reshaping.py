"""Plans the communication that a reshape needs when it changes how a tensor is split.

Think of a tensor's flat index as a number with mixed radices. Each mesh axis owns one digit,
whose place is the product of the radices of all more significant digits. An axis whose place is
the same before and after needs no communication.

With `rows` split over the axis `x`, for example, `x` has the place 1 in [rows=4, columns=6], and
so it has in [cells=24] if it splits `cells`. If it splits `columns` instead, its place is 4.
"""

import itertools
import operator
from dataclasses import dataclass

from mtf_lib.core.layout import NamedSizes, Placement


@dataclass(frozen=True)
class Move:
    """A mesh axis stops splitting tensor axis `join`, starts to split tensor axis `split`, or both.

    The first is an all-gather, the second needs no communication, and both are an all-to-all.
    """

    axis: str
    join: int | None
    split: int | None


@dataclass(frozen=True)
class ReshapePlan:
    """A reshape as the moves `before`, a local reshape to `slice_shape`, and the moves `after`."""

    before: list[Move]
    slice_shape: list[int]
    after: list[Move]


class _Digits:
    """The digits that mesh axes own in the flat index of one shape.

    Attributes:
        sizes: The size of each dimension.
        axes: For each dimension, the mesh axes that split it, outermost first.
    """

    def __init__(self, placement: Placement, shape: NamedSizes) -> None:
        """Records how `shape` is split, treating its flat index as a mixed-radix number.

        Each mesh axis owns one digit. A digit's place is the product of the radices before it, so a
        dimension's first place is the product of the sizes of the earlier dimensions.
        """
        self._ways = placement.mesh.ways
        self.sizes = [size for _, size in shape]
        self.axes = [list(axes) for axes in placement.split(shape)]
        self._first_places = list(itertools.accumulate(self.sizes, operator.mul, initial=1))

    def places(self) -> dict[str, int]:
        """Maps each mesh axis that splits the shape to its place in the tensor's flat index.

        The place is the product of the earlier dimensions' sizes and of the outer mesh axes on the
        same dimension. An axis with the same place in two shapes picks the same elements in both.
        """
        return {
            axis: first_place * self._ways(axes[:rank])
            for first_place, axes in zip(self._first_places, self.axes, strict=False)
            for rank, axis in enumerate(axes)
        }

    def next_place(self, dimension: int) -> int:
        """The place in the flat index that one more mesh axis would get on axis `dimension`.

        That is the product of the earlier dimensions' sizes, times this one's current slice count.
        """
        return self._first_places[dimension] * self._ways(self.axes[dimension])

    def outer_axes(self, axis: str) -> list[str]:
        """The mesh axes that split the same dimension before `axis` does."""
        return next(axes[: axes.index(axis)] for axes in self.axes if axis in axes)

    def apply(self, move: Move) -> None:
        """Records that mesh axis `move.axis` leaves tensor axis `join` and splits axis `split`.

        Either may be None.
        """
        if move.join is not None:
            self.axes[move.join].pop()
        if move.split is not None:
            self.axes[move.split].append(move.axis)


def plan_reshape(placement: Placement, old: NamedSizes, new: NamedSizes) -> ReshapePlan:
    """Plans the moves between devices that a reshape from `old` to `new` needs.

    Returns the moves (all-gathers, all-to-alls and local splits) to make first, the shape to which
    each device then reshapes its slice, and the local splits to make afterwards. A mesh axis that
    picks the same elements in both shapes (has the same "place") needs no move.
    """
    ways = placement.mesh.ways
    current = _Digits(placement, old)
    goal = _Digits(placement, new)
    goal_places = goal.places()

    def is_settled(axis: str) -> bool:
        """Whether mesh `axis`, and each axis outside it, already slices the data as wanted."""
        if axis not in goal_places or current.places().get(axis) != goal_places[axis]:
            return False
        return all(map(is_settled, current.outer_axes(axis) + goal.outer_axes(axis)))

    def dimension_to_split(axis: str) -> int | None:
        """The index of an old dimension that mesh `axis` can split to match the goal, or None."""
        if axis not in goal_places or not all(map(is_settled, goal.outer_axes(axis))):
            return None
        for dimension, axes in enumerate(current.axes):
            has_right_place = current.next_place(dimension) == goal_places[axis]
            divides = current.sizes[dimension] % ways([*axes, axis]) == 0
            if has_right_place and divides and all(map(is_settled, axes)):
                return dimension
        return None

    def next_move() -> Move | None:
        """The next move between devices before the local reshape, or None if there is none left.

        Splits and all-to-alls go before all-gathers, so that less is sent.
        """
        unused_axes = [axis for axis in goal_places if axis not in current.places()]
        moves = [Move(axis, None, dimension_to_split(axis)) for axis in unused_axes]
        for dimension, axes in enumerate(current.axes):
            # Only a dimension's innermost axis can leave it.
            if axes and not is_settled(axes[-1]):
                moves.append(Move(axes[-1], dimension, dimension_to_split(axes[-1])))
        splits = [move for move in moves if move.split is not None]
        gathers = [move for move in moves if move.join is not None]
        return next(iter(splits + gathers), None)

    before = []
    while move := next_move():
        before.append(move)
        current.apply(move)

    settled_axes = current.places()
    slice_shape = [
        size // ways(axis for axis in axes if axis in settled_axes)
        for size, axes in zip(goal.sizes, goal.axes, strict=True)
    ]
    after = [
        Move(axis, None, dimension)
        for dimension, axes in enumerate(goal.axes)
        for axis in axes
        if axis not in settled_axes
    ]
    return ReshapePlan(before, slice_shape, after)
