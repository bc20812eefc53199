"""Choosing the mesh and the layout with the least estimated step time that fit in memory."""

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from mtf_lib.cluster.hardware import Hardware
from mtf_lib.core.layout import Placement
from mtf_lib.planning.estimate import Estimate, estimate
from mtf_lib.planning.job import Job
from mtf_lib.planning.search_space import (
    DATA_DIMENSIONS,
    Candidate,
    DimensionSet,
    Factor,
    SearchSpace,
    prime_factors,
)
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import progress_bar

# How many layouts are reported, and how many may be estimated in full to choose them.
_MOST_REPORTED = 4
_MOST_FINALISTS = 16
# How many of the best so far have their neighbours tried.
_BEAM_SIZE = 3
# The search ends once it has built this many operations. A clock would make hosts disagree.
_OPERATION_BUDGET = 10**6
_LEAST_TRIED = 60


class _Visited(NamedTuple):
    """A candidate that the search has estimated, with the neighbours that it has yet to try."""

    cost: Estimate
    neighbours: Iterator[Candidate]


def _rank(cost: Estimate, hardware: Hardware) -> tuple[int, float, int, str]:
    """A sort key: layouts that fit, the fastest first, and then the others by how far they miss."""
    excess_bytes = max(cost.bytes - hardware.chip.memory, 0)
    return excess_bytes, cost.seconds, cost.bytes, str(cost.placement.layout)


def _starting_candidates(space: SearchSpace, devices: int) -> Iterator[Candidate]:
    """The meshes of one axis, and then those of a model and a batch axis in each proportion.

    The layout search starts from these. Each assigns every prime factor of `devices` a set of
    tensor dimensions to split.
    """
    sizes = prime_factors(devices)
    for dimensions in [*space.maximal_sets, DimensionSet()]:
        yield space.candidate(Factor(size, dimensions) for size in sizes)
    model_sets = [
        dimensions for dimensions in space.maximal_sets if not dimensions & DATA_DIMENSIONS
    ]
    model_set = max(model_sets, key=len, default=DimensionSet())
    batch_sets = [dimensions for dimensions in space.maximal_sets if "batch" in dimensions]
    for batch_set in batch_sets:
        for cut in range(1, len(sizes)):
            model_factors = [Factor(size, model_set) for size in sizes[:cut]]
            batch_factors = [Factor(size, batch_set) for size in sizes[cut:]]
            yield space.candidate(model_factors + batch_factors)


def _neighbours(space: SearchSpace, candidate: Candidate) -> Iterator[Candidate]:
    """The layouts one change away from `candidate`, for a local search to try.

    A candidate gives each prime factor of the device count a set of tensor dimensions to split. One
    factor, or all with its set, gets another: a largest set that can share a mesh axis, another
    factor's set, or its own with one dimension more or less.
    """
    sets_in_use = [factor.dimensions for factor in candidate]
    for factor in dict.fromkeys(candidate):
        old_set = factor.dimensions
        other_factors = list(candidate)
        other_factors.remove(factor)
        one_changed = [old_set ^ {name} for name in space.dimensions]
        for new_set in [
            *space.maximal_sets,
            *sets_in_use,
            *filter(space.can_share_axis, one_changed),
        ]:
            yield space.candidate([*other_factors, Factor(factor.size, new_set)])
            yield space.candidate(
                Factor(size, new_set if dimensions == old_set else dimensions)
                for size, dimensions in candidate
            )


def best_layouts(job: Job, hardware: Hardware) -> list[Estimate]:
    """Searches for a job's fastest layouts that fit in memory, and returns a few, the best first.

    If none fits, the first is that which needs the least memory. The search goes from neighbour to
    neighbour, so on a large mesh it may miss a better one.
    """
    unsplit = job.sketch(Placement())
    space = SearchSpace(unsplit)
    operation_count = len(unsplit.graph.operations + unsplit.graph.nested)
    most_tried = max(_OPERATION_BUDGET // operation_count, _LEAST_TRIED)
    starts = _starting_candidates(space, hardware.devices)
    tried: set[Candidate] = set()
    best_first: list[_Visited] = []
    with progress_bar("Trying layouts", unit=" layouts", leave=False) as bar:
        while len(tried) < most_tried:
            neighbours = [visited.neighbours for visited in best_first[:_BEAM_SIZE]]
            waiting = itertools.chain(starts, *neighbours)
            candidate = next((other for other in waiting if other not in tried), None)
            if candidate is None:
                break
            tried.add(candidate)
            bar.update()
            cost = _estimate_sketch(job, space.placement(candidate), hardware)
            if cost is not None:
                entry = _Visited(cost, _neighbours(space, candidate))
                bisect.insort(best_first, entry, key=lambda visited: _rank(visited.cost, hardware))
    return _finalists(job, [visited.cost for visited in best_first], hardware)


def _estimate_sketch(job: Job, placement: Placement, hardware: Hardware) -> Estimate | None:
    """A quick estimate of a mesh and layout's cost, from a step whose layers are built as a loop.

    None if the model cannot be split that way.
    """
    try:
        return estimate(job.sketch(placement), hardware)
    except UserError:  # Some dimensions meet, or fail to divide, only once others are split.
        return None


def _finalists(job: Job, sketches: list[Estimate], hardware: Hardware) -> list[Estimate]:
    """Estimates the most promising layouts again from their full graphs, and returns the best few.

    `sketches` are the search's quick estimates, the best first. It stops once enough fit in memory.
    """

    def rank(cost: Estimate) -> tuple[int, float, int, str]:
        return _rank(cost, hardware)

    limit = hardware.chip.memory
    # Of layouts that take about as long, one is enough.
    best_by_time: dict[str, Estimate] = {}
    for sketch in sketches[:_MOST_FINALISTS]:
        cost = job.estimate(sketch.placement, hardware)
        rounded_time = f"{cost.seconds:.3g}"
        best_by_time[rounded_time] = min(cost, best_by_time.get(rounded_time, cost), key=rank)
        fitting_count = sum(other.bytes <= limit for other in best_by_time.values())
        # Sketches that fit come first, so none follows one that does not.
        no_more_will_fit = sketch.bytes > limit
        useful_count = len(best_by_time) if no_more_will_fit else fitting_count
        if useful_count >= _MOST_REPORTED:
            break
    return sorted(best_by_time.values(), key=rank)[:_MOST_REPORTED]
