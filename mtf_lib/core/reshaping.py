"""Plans the communication that a reshape needs when it changes how a tensor is split.

Think of a tensor's flat index as a number with mixed radices. Each mesh axis owns one digit,
whose place is the product of everything outside it. An axis whose place is the same before and
after needs no communication.
"""

import itertools
import operator
from dataclasses import dataclass

from mtf_lib.core.layout import NamedSizes, Placement


@dataclass(frozen=True)
class Move:
    """A mesh axis leaves tensor axis `join`, starts to split tensor axis `split`, or both."""

    axis: str
    join: int | None
    split: int | None


@dataclass(frozen=True)
class Plan:
    before: list[Move]
    slice_shape: list[int]
    after: list[Move]


class _Digits:
    """The mesh axes that split each dimension of one shape."""

    def __init__(self, placement: Placement, shape: NamedSizes) -> None:
        self._ways = placement.mesh.ways
        self.sizes = [size for _, size in shape]
        self._outer = list(itertools.accumulate(self.sizes, operator.mul, initial=1))
        self.axes = [list(axes) for axes in placement.split(shape)]

    def places(self) -> dict[str, int]:
        return {
            axis: outer * self._ways(axes[:rank])
            for outer, axes in zip(self._outer, self.axes, strict=False)
            for rank, axis in enumerate(axes)
        }

    def next_place(self, index: int) -> int:
        return self._outer[index] * self._ways(self.axes[index])

    def outside(self, axis: str) -> list[str]:
        """The axes that split the same dimension before `axis` does."""
        return next(axes[: axes.index(axis)] for axes in self.axes if axis in axes)


def plan(placement: Placement, old: NamedSizes, new: NamedSizes) -> Plan:
    ways = placement.mesh.ways
    now, goal = _Digits(placement, old), _Digits(placement, new)
    wanted = goal.places()

    def settled(axis: str) -> bool:
        in_place = axis in wanted and now.places().get(axis) == wanted[axis]
        return in_place and all(map(settled, now.outside(axis) + goal.outside(axis)))

    def landing(axis: str) -> int | None:
        """The old dimension that `axis` could split right now to settle."""
        if axis not in wanted or not all(map(settled, goal.outside(axis))):
            return None
        for index, axes in enumerate(now.axes):
            fits = (
                now.next_place(index) == wanted[axis]
                and now.sizes[index] % ways([*axes, axis]) == 0
            )
            if fits and all(map(settled, axes)):
                return index
        return None

    def next_move() -> Move | None:
        """Splits first and gathers last, so that as little as possible is sent."""
        moves = [Move(axis, None, landing(axis)) for axis in wanted if axis not in now.places()]
        moves += [
            Move(axes[-1], index, landing(axes[-1]))
            for index, axes in enumerate(now.axes)
            if axes and not settled(axes[-1])
        ]
        splits = [move for move in moves if move.split is not None]
        return next(iter(splits + [move for move in moves if move.join is not None]), None)

    before = []
    while move := next_move():
        before.append(move)
        if move.join is not None:
            now.axes[move.join].pop()
        if move.split is not None:
            now.axes[move.split].append(move.axis)

    held = now.places()
    slice_shape = [
        size // ways(axis for axis in axes if axis in held)
        for size, axes in zip(goal.sizes, goal.axes, strict=True)
    ]
    after = [
        Move(axis, None, index)
        for index, axes in enumerate(goal.axes)
        for axis in axes
        if axis not in held
    ]
    return Plan(before, slice_shape, after)
