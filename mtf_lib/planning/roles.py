"""The layouts that a model allows, described by what each mesh axis splits: its role."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from mtf_lib.core.layout import STORED, DeviceMesh, Layout, Placement
from mtf_lib.core.step import Step

Role = frozenset[str]
# A role for each prime factor of the number of devices, in a fixed order.
Choice = tuple[tuple[int, Role], ...]

# These hold next to nothing, or exist only beside another dimension that a layout does split.
_MINOR = {"max_length", "memory_length", "buckets", "labels"}
# An axis is named for the first of these that it splits.
_AXIS_NAMES = {"batch": "batch", "length": "length", "experts": "experts", "d_model": "width"}
_OUTER_FIRST = (*_AXIS_NAMES.values(), "model", "spare")


def prime_factors(number: int) -> list[int]:
    factor = next((n for n in range(2, number + 1) if number % n == 0), None)
    return [] if factor is None else [factor, *prime_factors(number // factor)]


def ordered(parts: Sequence[tuple[int, Role]]) -> Choice:
    return tuple(sorted(parts, key=lambda part: (part[0], sorted(part[1]))))


def _axis_name(role: Role) -> str:
    named = (axis for dimension, axis in _AXIS_NAMES.items() if dimension in role)
    return next(named, "model" if role else "spare")


class Roles:
    """Read from a step on one device.

    Attributes:
        dimensions: Those that a layout may split, and those worth storing split.
        fullest: The roles to which no dimension can be added.
    """

    def __init__(self, step: Step) -> None:
        graph, self._sizes = step.graph, dict[str, int]()
        meetings = [dict(shape) for shape in graph.meetings]
        whole = {name for op in graph.operations + graph.nested for name in op.unsplittable_dims}
        for name, size in (dim for shape in meetings for dim in shape.items()):
            if not (name.startswith("_") or name in _MINOR or name in whole):
                self._sizes[name] = math.gcd(size, self._sizes.get(name, 0))
        self._sizes = {name: size for name, size in self._sizes.items() if size > 1}
        self._meet = {pair for shape in meetings for pair in itertools.permutations(shape, 2)}
        self._stored = frozenset(STORED + name for name in self._covering(step))
        self.dimensions = [*self._sizes, *sorted(self._stored)]
        self.fullest = list(dict.fromkeys(self._fullest()))

    def _covering(self, step: Step) -> list[str]:
        """Few dimensions, of which nearly every weight has one."""
        weights = [x.shape for x in step.variables.values() if x.trainable or x.frozen_model]
        chosen = list[str]()
        least = sum(shape.size for shape in weights) / 100
        while True:
            sizes = Counter[str]()
            for shape in weights:
                sizes.update({dim.name: shape.size for dim in shape if dim.name in self._sizes})
            if not sizes or sizes.most_common(1)[0][1] < least:
                # The first rule is passed over for weights whose experts take one of its axes.
                return chosen + ["expert_hidden"] * ("expert_hidden" in self._sizes)
            chosen.append(sizes.most_common(1)[0][0])
            weights = [shape for shape in weights if chosen[-1] not in shape.dimension_names]

    def allows(self, role: Role) -> bool:
        return self._meet.isdisjoint(itertools.combinations(role, 2))

    def _fullest(self) -> Iterator[Role]:
        """For each pair of dimensions that may share an axis, those and as many more as can."""
        for first in itertools.combinations_with_replacement(self._sizes, 2):
            role = frozenset(first)
            if self.allows(role):
                for name in self._sizes:
                    role = role | {name} if self.allows(role | {name}) else role
                yield role
                if role & {"batch", "length"}:
                    yield role | self._stored

    def fitted(self, parts: Sequence[tuple[int, Role]]) -> Choice:
        """Without the splits that a dimension is too small for, or that change nothing."""
        left, kept = dict(self._sizes), []
        for factor, role in sorted(parts, key=lambda part: len(part[1] & self._stored)):
            role = frozenset(x for x in role if x in self._stored or left[x] % factor == 0)
            left |= {name: left[name] // factor for name in role - self._stored}
            kept.append((factor, role))
        fitted = []
        for factor, role in kept:
            for stored in sorted(role & self._stored):
                name = stored.removeprefix(STORED)
                if name in role or left[name] % factor:
                    role -= {stored}
                else:
                    left[name] //= factor
            fitted.append((factor, role))
        return ordered(fitted)

    def placement(self, choice: Choice) -> Placement:
        sizes: dict[Role, int] = {}
        for factor, role in choice:
            sizes[role] = sizes.get(role, 1) * factor
        names, uses = dict[Role, str](), Counter[str]()
        for role in sorted(sizes, key=lambda x: (_OUTER_FIRST.index(_axis_name(x)), sorted(x))):
            uses[name := _axis_name(role)] += 1
            names[role] = name if uses[name] == 1 else f"{name}{uses[name]}"
        if not names:
            return Placement.parse("batch:1", "batch:batch")
        mesh = DeviceMesh(tuple((name, sizes[role]) for role, name in names.items()))
        rules = [
            (x, tuple(name for role, name in names.items() if x in role)) for x in self.dimensions
        ]
        return Placement(mesh, Layout(tuple(rule for rule in rules if rule[1])))
