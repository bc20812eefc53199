"""Choosing the mesh and the layout with the least estimated step time that fit in memory."""

import bisect
import itertools
from collections.abc import Iterator

from mtf_lib.cluster.hardware import Hardware
from mtf_lib.core.layout import Placement
from mtf_lib.planning.estimate import Estimate, estimate
from mtf_lib.planning.job import Job
from mtf_lib.planning.roles import Choice, Role, Roles, prime_factors
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import progress_bar

SHOWN = 4
# How many of the best so far have their neighbours tried.
_BEAM = 3
# The search ends once it has built this many operations. A clock would make hosts disagree.
_BUDGET, _LEAST_TRIED = 10**6, 60


def rank(found: Estimate, hardware: Hardware) -> tuple[int, float, int, str]:
    """Those that fit come first, the fastest first. The others follow by how far they miss."""
    excess = max(found.bytes - hardware.chip.memory, 0)
    return excess, found.seconds, found.bytes, str(found.placement.layout)


def _starts(roles: Roles, factors: list[int]) -> Iterator[Choice]:
    """Each single role, and each way to share the devices between the batch and the widest role."""
    for role in [*roles.fullest, Role()]:
        yield roles.fitted([(factor, role) for factor in factors])
    widest = max(
        (role for role in roles.fullest if not role & {"batch", "length"}), key=len, default=Role()
    )
    for role, cut in itertools.product(roles.fullest, range(1, len(factors))):
        if "batch" in role:
            yield roles.fitted([(x, role if n >= cut else widest) for n, x in enumerate(factors)])


def _neighbours(roles: Roles, choice: Choice) -> Iterator[Choice]:
    """One factor, or a whole axis, takes another role, or gains or loses a dimension."""
    for factor, old in dict.fromkeys(choice):
        nudged = filter(roles.allows, (old ^ {name} for name in roles.dimensions))
        for new in [*roles.fullest, *(role for _, role in choice), *nudged]:
            rest = list(choice)
            rest.remove((factor, old))
            yield roles.fitted([*rest, (factor, new)])
            yield roles.fitted([(x, new if role == old else role) for x, role in choice])


def best_layouts(job: Job, hardware: Hardware) -> list[Estimate]:
    """The best, and the runners-up. The search goes from neighbour to neighbour, so on a large
    mesh it may miss a better one. If none fits, the first is that which needs the least memory.
    """
    whole = job.sketch(Placement())
    roles, budget = Roles(whole), _BUDGET // len(whole.graph.operations + whole.graph.nested)
    tried: set[Choice] = set()
    found: list[tuple[Estimate, Iterator[Choice]]] = []  # The best first, with their neighbours.
    starts = _starts(roles, prime_factors(hardware.devices))
    with progress_bar("Trying layouts", unit=" layouts", leave=False) as bar:
        while len(tried) < max(budget, _LEAST_TRIED):
            untried = itertools.chain(starts, *(neighbours for _, neighbours in found[:_BEAM]))
            choice = next((x for x in untried if x not in tried), None)
            if choice is None:
                break
            tried.add(choice)
            bar.update()
            if cost := _attempt(job, roles.placement(choice), hardware):
                entry = cost, _neighbours(roles, choice)
                bisect.insort(found, entry, key=lambda x: rank(x[0], hardware))
    return _finalists(job, [cost for cost, _ in found], hardware)


def _attempt(job: Job, placement: Placement, hardware: Hardware) -> Estimate | None:
    try:
        return estimate(job.sketch(placement), hardware)
    except UserError:  # Some dimensions meet, or fail to divide, only once others are split.
        return None


def _finalists(job: Job, sketched: list[Estimate], hardware: Hardware) -> list[Estimate]:
    """Estimates the real steps of the best sketches, until enough are known to fit."""
    found: dict[str, Estimate] = {}
    for sketch in sketched[: 4 * SHOWN]:
        real = job.estimate(sketch.placement, hardware)
        key = f"{real.seconds:.3g}"  # Of those that take about as long, one is enough.
        found[key] = min(real, found.get(key, real), key=lambda x: rank(x, hardware))
        fitting = sum(x.bytes <= hardware.chip.memory for x in found.values())
        if fitting >= SHOWN or (len(found) >= SHOWN and sketch.bytes > hardware.chip.memory):
            break
    return sorted(found.values(), key=lambda x: rank(x, hardware))[:SHOWN]
