"""Choosing the mesh, layout and savings that fit in memory with the least estimated step time."""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from mtf_lib.cluster.hardware import Hardware
from mtf_lib.core.layout import Placement
from mtf_lib.core.row_mixing import rows_in_a_group
from mtf_lib.core.step import Step
from mtf_lib.planning.estimate import ACTIVATIONS, SLACK, Estimate, estimate
from mtf_lib.planning.job import Job
from mtf_lib.planning.savings import Savings, stacks_of, treats_rows_apart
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
_OPERATION_BUDGET = 180_000
_FINALISTS_BUDGET = 60_000
# A stack of this many cycles may leave a few out of a pipeline, so that 8 stages divide the rest.
_DEEP = 40


class _Visited(NamedTuple):
    """A candidate that the search has estimated, with the neighbours that it has yet to try."""

    cost: Estimate
    neighbours: Iterator[Candidate]


def _rank(cost: Estimate, hardware: Hardware) -> tuple[int, float, int, str]:
    """A sort key: layouts that fit, the fastest first, and then the others by how far they miss."""
    excess_bytes = max(cost.bytes - hardware.chip.memory, 0)
    return excess_bytes, cost.seconds, cost.bytes, str(cost.placement.layout)


def _starting_candidates(space: SearchSpace, devices: int) -> Iterator[Candidate]:
    """The usual layouts, the likeliest first: a batch axis, with one for the model or the stages.

    Each assigns every prime factor of `devices` a set of tensor dimensions to split.
    """
    sizes = prime_factors(devices)
    batch_sets = [dimensions for dimensions in space.maximal_sets if "batch" in dimensions]
    batch_sets.sort(key=len, reverse=True)
    stage_sets = [dimensions for dimensions in space.maximal_sets if "layers" in dimensions]
    model_sets = [x for x in space.maximal_sets if not x & DATA_DIMENSIONS and x not in stage_sets]
    model_set = max(model_sets, key=len, default=DimensionSet())

    def with_first(sets: list[DimensionSet], rest: DimensionSet) -> Candidate:
        return space.candidate(map(Factor, sizes, itertools.chain(sets, itertools.repeat(rest))))

    for batch_set in batch_sets:
        for cut in range(len(sizes)):
            yield with_first([model_set] * cut, batch_set)
        for stage_set, cut in itertools.product(stage_sets, (0, 3)):
            yield with_first([*[stage_set] * 2, *[model_set] * cut], batch_set)
    for dimensions in [*space.maximal_sets, DimensionSet()]:
        yield with_first([], dimensions)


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


def _most_stages(job: Job) -> int:
    """The number that a pipeline's stages must divide, to share nearly all the layers evenly."""
    objective = job.objective.chosen
    if not job.trains or job.decodes or (objective and objective.on_policy):
        return 1
    counts = [stack.cycles // stack.stage_rounds for stack in stacks_of(job.model).values()]
    return math.gcd(*(count - count % 8 if count >= _DEEP else count for count in counts)) or 1


class _Search:
    """Goes from the usual layouts to their better neighbours, within a budget of work."""

    def __init__(self, job: Job, hardware: Hardware) -> None:
        """Reads from the job's step on one device what can be split."""
        self._job = job
        self._hardware = hardware
        self._operations_built = 0
        unsplit = job.sketch(Placement())
        self._space = SearchSpace(unsplit, _most_stages(job))
        self._rows_together = rows_in_a_group(unsplit.graph.operations + unsplit.graph.nested)
        self._best_first: list[_Visited] = []

    def _rank(self, cost: Estimate) -> tuple[int, float, int, str]:
        return _rank(cost, self._hardware)

    def _fits(self, cost: Estimate) -> bool:
        return cost.bytes <= self._hardware.chip.memory

    def _estimate(self, step: Step, savings: Savings) -> Estimate:
        """A step's cost. Building it counts against the budget."""
        self._operations_built += len(step.graph.operations) + len(step.graph.nested)
        return replace(estimate(step, self._hardware), savings=savings)

    def _sketch(self, placement: Placement, savings: Savings = Savings()) -> Estimate | None:
        """A quick estimate, from a step whose layers loop. None if it cannot be split that way."""
        try:
            return self._estimate(self._job.saving(savings).sketch(placement), savings)
        except UserError:  # Some dimensions meet, or fail to divide, only once others are split.
            return None

    def _more_microbatches(self, cost: Estimate) -> int | None:
        """The fewest microbatches that should make a step fit, and that change no result."""
        job = self._job
        if job.objective.chosen or not treats_rows_apart(job.model):
            return None
        shrinking = cost.memory[ACTIVATIONS] + cost.memory[SLACK]
        room = self._hardware.chip.memory - (cost.bytes - shrinking)
        groups, left_over = divmod(
            job.data.batch_size, cost.placement.ways("batch") * self._rows_together
        )
        if room <= 0 or left_over:
            return None
        least = (cost.savings.microbatches or job.update.microbatches) * shrinking / room
        return next((n for n in range(math.ceil(least), groups + 1) if groups % n == 0), None)

    def _in_microbatches(self, cost: Estimate | None) -> Estimate | None:
        """The same step in ever more microbatches, until it fits or no more are possible."""
        while cost and not self._fits(cost) and (count := self._more_microbatches(cost)):
            cost = self._sketch(cost.placement, replace(cost.savings, microbatches=count))
        return cost

    def _made_to_fit(self, cost: Estimate) -> Estimate:
        """The best of a step that is too large and of its forms that save memory."""
        forms = [cost, self._in_microbatches(cost)]
        stacks = stacks_of(self._job.model).values()
        # Recomputing adds about a third to the arithmetic.
        with_recomputing = cost.seconds + cost.compute_seconds / 4
        is_settled = forms[1] and self._fits(forms[1]) and forms[1].seconds < with_recomputing
        if not (is_settled or all(stack.recompute for stack in stacks)):
            recomputing = self._sketch(cost.placement, Savings(recompute=True))
            forms.append(self._in_microbatches(recomputing))
        return min(filter(None, forms), key=self._rank)

    def _with_more_rounds(self, cost: Estimate) -> Estimate:
        """The better of a pipeline's step, and of the same with twice the rounds if they divide."""
        stages = cost.placement.ways("layers")
        rounds = {stack.stage_rounds for stack in stacks_of(self._job.model).values()}
        if stages == 1 or rounds != {1} or _most_stages(self._job) % (2 * stages):
            return cost
        circular = self._sketch(cost.placement, replace(cost.savings, stage_rounds=2))
        return min(filter(None, [cost, circular]), key=self._rank)

    def _visit(self, candidate: Candidate) -> None:
        """Estimates a candidate. Savings only slow it, so they are tried only if it may yet win."""
        cost = self._sketch(self._space.placement(candidate))
        if cost is None:
            return
        best = self._best_first[0].cost if self._best_first else None
        may_win = best is None or not self._fits(best) or cost.seconds < best.seconds
        has_room = cost.bytes - cost.working_bytes < self._hardware.chip.memory
        if self._job.trains and may_win and has_room and not self._fits(cost):
            cost = self._made_to_fit(cost)
        if self._fits(cost):
            cost = self._with_more_rounds(cost)
        entry = _Visited(cost, _neighbours(self._space, candidate))
        bisect.insort(self._best_first, entry, key=lambda visited: self._rank(visited.cost))

    def sketches(self) -> list[Estimate]:
        """Searches, and gives the quick estimate of each candidate tried, the best first."""
        starts = _starting_candidates(self._space, self._hardware.devices)
        tried: set[Candidate] = set()
        with progress_bar("Trying layouts", unit=" layouts", leave=False) as bar:
            while self._operations_built < _OPERATION_BUDGET or not self._best_first:
                neighbours = [visited.neighbours for visited in self._best_first[:_BEAM_SIZE]]
                # Half of the budget is kept for the neighbours of the best.
                is_early = self._operations_built < _OPERATION_BUDGET / 2
                sources = [starts, *neighbours] if is_early else [*neighbours, starts]
                candidate = next((x for x in itertools.chain(*sources) if x not in tried), None)
                if candidate is None:
                    break
                tried.add(candidate)
                bar.update()
                self._visit(candidate)
        return [visited.cost for visited in self._best_first]

    def finalists(self, sketches: list[Estimate]) -> list[Estimate]:
        """Estimates the most promising again from their full graphs, and gives the best few."""
        self._operations_built = 0
        # Of layouts that take about as long, one is enough.
        best_by_time: dict[str, Estimate] = {}
        for sketch in sketches[:_MOST_FINALISTS]:
            step = self._job.saving(sketch.savings).step(sketch.placement)
            cost = self._estimate(step, sketch.savings)
            rounded_time = f"{cost.seconds:.3g}"
            rival = best_by_time.get(rounded_time, cost)
            best_by_time[rounded_time] = min(cost, rival, key=self._rank)
            fitting_count = sum(map(self._fits, best_by_time.values()))
            # Sketches that fit come first, so none follows one that does not.
            useful_count = fitting_count if self._fits(sketch) else len(best_by_time)
            is_spent = self._operations_built > _FINALISTS_BUDGET
            if useful_count >= _MOST_REPORTED or (useful_count and is_spent):
                break
        return sorted(best_by_time.values(), key=self._rank)[:_MOST_REPORTED]


def best_layouts(job: Job, hardware: Hardware) -> list[Estimate]:
    """Searches for a job's fastest layouts that fit in memory, and returns a few, the best first.

    Each comes with the savings that it needs. If none fits, the first is that which needs the least
    memory. The search goes from neighbour to neighbour, so on a large mesh it may miss the best.
    """
    search = _Search(job, hardware)
    return search.finalists(search.sketches())
