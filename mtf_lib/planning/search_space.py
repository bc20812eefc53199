"""The meshes and layouts that a model allows, in a form that a search can change bit by bit.

The number of devices is broken into its prime factors, and each factor splits some of the model's
dimensions. With 8 devices, the factors 2 {batch}, 2 {batch} and 2 {heads, d_ff} stand for the mesh
`batch:4,model:2` with the layout `batch:batch,heads:model,d_ff:model`.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from mtf_lib.core.layout import STORED, DeviceMesh, Layout, Placement
from mtf_lib.core.step import Step

# The names of the dimensions that one mesh axis splits.
DimensionSet = frozenset[str]


class Factor(NamedTuple):
    """A prime factor of the number of devices, and the dimensions that it splits."""

    size: int
    dimensions: DimensionSet


# A mesh with its layout: all the factors, sorted so that equal candidates compare as equal.
Candidate = tuple[Factor, ...]

# Splitting one of these shares out the data, and not the weights.
DATA_DIMENSIONS = frozenset({"batch", "length"})
# These hold next to nothing, or exist only beside another dimension that a layout does split.
_NEVER_SPLIT = {"max_length", "memory_length", "buckets", "labels"}
# An axis is named for the first of these that it splits.
_AXIS_NAMES = {"layers": "stage", "batch": "batch", "length": "length", "experts": "experts"}
_AXIS_NAMES |= {"d_model": "width"}
# Of all that a model splits, only this lies outside its layers.
_BESIDE_STAGES = frozenset({"layers", "vocab"})
_AXES_OUTER_FIRST = (*_AXIS_NAMES.values(), "model", "spare")


def prime_factors(number: int) -> list[int]:
    """The prime factors of a number, with repeats, the smallest first."""
    for divisor in range(2, number + 1):
        if number % divisor == 0:
            return [divisor, *prime_factors(number // divisor)]
    return []


def _axis_name(dimensions: DimensionSet) -> str:
    """What to call a mesh axis that splits these dimensions."""
    for dimension, axis in _AXIS_NAMES.items():
        if dimension in dimensions:
            return axis
    return "model" if dimensions else "spare"


def _name_axes(axes: Iterable[DimensionSet]) -> dict[DimensionSet, str]:
    """Gives mesh axes distinct names, such as 'model' and 'model2', and orders them outer first."""

    def position(dimensions: DimensionSet) -> tuple[int, list[str]]:
        return _AXES_OUTER_FIRST.index(_axis_name(dimensions)), sorted(dimensions)

    names = {}
    uses: Counter[str] = Counter()
    for dimensions in sorted(axes, key=position):
        name = _axis_name(dimensions)
        uses[name] += 1
        names[dimensions] = name if uses[name] == 1 else f"{name}{uses[name]}"
    return names


def _splittable_sizes(step: Step, shapes: Iterable[dict[str, int]]) -> dict[str, int]:
    """The dimensions of `shapes` that a layout may split, each with the gcd of its sizes.

    A number of devices must divide that gcd to split the dimension evenly everywhere.
    """
    operations = step.graph.operations + step.graph.nested
    unsplittable = {name for op in operations for name in op.unsplittable_dims} | _NEVER_SPLIT
    sizes: dict[str, int] = {}
    for shape in shapes:
        for name, size in shape.items():
            if not name.startswith("_") and name not in unsplittable:
                sizes[name] = math.gcd(size, sizes.get(name, 0))
    return {name: size for name, size in sizes.items() if size > 1}


def _storage_dimensions(step: Step, splittable: Collection[str]) -> list[str]:
    """A few dimensions along which nearly all weights can be sharded in storage, as in FSDP.

    It keeps picking the `splittable` one that covers the most parameters not yet covered, down to
    a thousandth of them.
    """
    uncovered = [
        variable.shape
        for variable in step.variables.values()
        if variable.trainable or variable.frozen_model
    ]
    least_parameters = sum(shape.size for shape in uncovered) / 1000
    chosen = []
    while True:
        parameters: Counter[str] = Counter()
        for shape in uncovered:
            parameters.update({dim.name: shape.size for dim in shape if dim.name in splittable})
        if not parameters or max(parameters.values()) < least_parameters:
            break
        best = max(parameters, key=lambda name: parameters[name])
        chosen.append(best)
        uncovered = [shape for shape in uncovered if best not in shape.dimension_names]
    # The first rule is passed over for weights whose experts take one of its axes.
    if "expert_hidden" in splittable:
        chosen.append("expert_hidden")
    return chosen


class SearchSpace:
    """The ways in which a model can be split, as read from its step on one device.

    Attributes:
        dimensions: Those that a layout may split, and those worth storing split.
        maximal_sets: Sets of dimensions that can share a mesh axis, to which none can be added.
    """

    def __init__(self, step: Step, most_stages: int = 1) -> None:
        """Reads from a step's graph which dimensions can be split, and which over one axis.

        The number of a pipeline's stages must divide `most_stages`.
        """
        shapes = [dict(shape) for shape in step.graph.meetings]
        self._sizes = _splittable_sizes(step, shapes)
        # Two dimensions of one tensor or operation cannot be split over the same axis.
        self._conflicts = {pair for shape in shapes for pair in itertools.permutations(shape, 2)}
        self._stored = frozenset(STORED + name for name in _storage_dimensions(step, self._sizes))
        if most_stages > 1:
            self._sizes["layers"] = most_stages
        self.dimensions = [*self._sizes, *sorted(self._stored)]
        self.maximal_sets = list(dict.fromkeys(self._find_maximal_sets()))

    def can_share_axis(self, dimensions: DimensionSet) -> bool:
        """Whether one mesh axis can split all of these dimensions."""
        if "layers" in dimensions and not dimensions <= _BESIDE_STAGES:
            return False
        return self._conflicts.isdisjoint(itertools.combinations(dimensions, 2))

    def _find_maximal_sets(self) -> Iterator[DimensionSet]:
        """Yields sets of dimensions that one mesh axis can split together, and no other can join.

        Each is grown from a pair. One that splits the data is also yielded with the dimensions that
        shard the weights in storage, as in FSDP.
        """
        for pair in itertools.combinations_with_replacement(self._sizes, 2):
            dimensions = frozenset(pair)
            if not self.can_share_axis(dimensions):
                continue
            for name in self._sizes:
                if self.can_share_axis(dimensions | {name}):
                    dimensions |= {name}
            yield dimensions
            if dimensions & DATA_DIMENSIONS:
                yield dimensions | self._stored

    def candidate(self, factors: Iterable[Factor]) -> Candidate:
        """A layout for the search, in canonical order and without impossible or useless splits.

        Each of `factors` is a prime factor of the device count, with the tensor dimensions that it
        splits. A 'stored' split shards only the weights in storage, as in FSDP.
        """
        remaining_sizes = dict(self._sizes)
        # Ordinary splits get the first claim on a dimension's size, and stored ones what is left.
        by_stored_count = sorted(factors, key=lambda factor: len(factor.dimensions & self._stored))
        kept = [self._drop_uneven_splits(factor, remaining_sizes) for factor in by_stored_count]
        kept = [self._drop_useless_stored_splits(factor, remaining_sizes) for factor in kept]
        return tuple(sorted(kept, key=lambda factor: (factor.size, sorted(factor.dimensions))))

    def _drop_uneven_splits(self, factor: Factor, remaining_sizes: dict[str, int]) -> Factor:
        """The factor without the dimensions that it cannot split evenly.

        A factor is a prime number of devices with the dimensions split over them. The entries of
        `remaining_sizes`, each dimension's size after earlier splits, are divided for those kept.
        'Stored' dimensions, which only shard weights in storage, are left alone.
        """
        dimensions = factor.dimensions
        for name in factor.dimensions - self._stored:
            if remaining_sizes[name] % factor.size:
                dimensions -= {name}
            else:
                remaining_sizes[name] //= factor.size
        return Factor(factor.size, dimensions)

    def _drop_useless_stored_splits(
        self, factor: Factor, remaining_sizes: dict[str, int]
    ) -> Factor:
        """The factor without 'stored' dimensions that it splits anyway, or cannot split evenly.

        A factor is a prime number of devices with the dimensions split over them, and a stored one
        shards only the weights in storage, as in FSDP. The entries of `remaining_sizes`, each
        dimension's size after earlier splits, are divided for those kept.
        """
        dimensions = factor.dimensions
        for stored in factor.dimensions & self._stored:
            name = stored.removeprefix(STORED)
            if name in dimensions or remaining_sizes[name] % factor.size:
                dimensions -= {stored}
            else:
                remaining_sizes[name] //= factor.size
        return Factor(factor.size, dimensions)

    def placement(self, candidate: Candidate) -> Placement:
        """The mesh and the layout that a candidate of the search stands for.

        A candidate lists the prime factors of the device count, each with the tensor dimensions
        that it splits. Factors with the same dimensions are multiplied into one mesh axis.
        """
        if not candidate:
            return Placement.parse("batch:1", "batch:batch")
        axis_sizes: dict[DimensionSet, int] = {}
        for size, dimensions in candidate:
            axis_sizes[dimensions] = axis_sizes.get(dimensions, 1) * size
        axis_names = _name_axes(axis_sizes)
        mesh_axes = [(name, axis_sizes[dimensions]) for dimensions, name in axis_names.items()]
        rules = []
        for dimension in self.dimensions:
            axes = tuple(name for dimensions, name in axis_names.items() if dimension in dimensions)
            if axes:
                rules.append((dimension, axes))
        return Placement(DeviceMesh(tuple(mesh_axes)), Layout(tuple(rules)))
