"""What to change when a job does not fit."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from mtf_lib.cluster.hardware import Hardware, format_bytes
from mtf_lib.core.layout import STORED, Layout, Placement
from mtf_lib.moe.layer import MixtureOfExperts
from mtf_lib.planning.estimate import Estimate, estimate
from mtf_lib.planning.job import Job
from mtf_lib.planning.savings import Savings, stacks_of
from mtf_lib.system.errors import UserError

# A change that saves less is not worth its price.
_LEAST_SAVING = 0.05

# The most by which an estimate has been seen to miss a compiler's figure.
_SHORTFALL = 0.29
NARROW = f"Estimates can fall {_SHORTFALL:.0%} short, so check with --compile before you pay."


class Change(NamedTuple):
    """A way to save memory: the flag that asks for it, and the job and placement that result."""

    flag: str
    job: Job
    placement: Placement


def is_narrow(estimated: int, limit: int) -> bool:
    """Whether `estimated` bytes fit the memory `limit` by less than the estimate's error."""
    return (1 - _SHORTFALL) * limit < estimated <= limit


def _caveat(before: Job, after: Job) -> str:
    """A warning, if the advice adds microbatches to a model whose results depend on them."""
    sublayers = (x for stack in stacks_of(after.model).values() for x in stack.sublayers)
    routes = any(isinstance(x, MixtureOfExperts) for x in sublayers)
    if after.update == before.update or not (routes or after.model.uses_batch_statistics):
        return ""
    what = "routing" if routes else "batch norm"
    return f"Microbatches can change the results, since each has its own statistics for {what}. "


def _recomputed(job: Job, placement: Placement) -> Iterator[Change]:
    """Yields the memory-saving change of recomputing activations in every stack of layers."""
    if stacks_of(job.model):
        savings = Savings(recompute=True)
        yield Change(str(savings), job.saving(savings), placement)


def _stored_split(job: Job, placement: Placement) -> Iterator[Change]:
    """Yields the memory-saving change of sharding the stored weights, as in FSDP.

    They are split along `d_model`, over the mesh axes that split the data, if there are any.
    """
    rules = dict(placement.layout.rules)
    if axes := placement.axes("batch") + placement.axes("length"):
        layout = Layout(tuple((rules | {f"{STORED}d_model": axes}).items()))
        yield Change(f"--layout {layout}", job, Placement(placement.mesh, layout))


def _in_microbatches(job: Job, placement: Placement) -> Iterator[Change]:
    """Yields a memory-saving change for each larger microbatch count dividing a device's rows."""
    rows = job.data.batch_size // placement.ways("batch")
    for count in range(job.update.microbatches + 1, rows + 1):
        if rows % count == 0:
            savings = Savings(microbatches=count)
            yield Change(str(savings), job.saving(savings), placement)


def suggestion(job: Job, found: Estimate, needed: int, hardware: Hardware) -> str:
    """Advice for a job that does not fit, from trying the ways to save memory one on another.

    `found` is its estimate, and `needed` its bytes, which may be a compiler's figure.
    """
    job = job.saving(found.savings)
    placement = found.placement
    limit = hardware.chip.memory
    scale = needed / found.bytes
    given = job
    flags = []
    for remedy in _stored_split, _recomputed, _in_microbatches:
        best = None
        for change in remedy(job, placement):
            with suppress(UserError):
                after = estimate(change.job.sketch(change.placement), hardware)
                if after.bytes * scale < max(needed * (1 - _LEAST_SAVING), limit):
                    best = change
                    needed = int(after.bytes * scale)
            if needed <= limit:
                break
        if best:
            flag, job, placement = best
            flags.append(flag)
        if needed <= limit:
            fit = f"It should fit, in about {format_bytes(needed)}, with: {' '.join(flags)}"
            doubt = f"{NARROW} " if is_narrow(needed, limit) else ""
            return _caveat(given, job) + doubt + fit
    times = 2 ** math.ceil(math.log2(needed / limit))
    tried = f"Even with {' '.join(flags)} it needs about {format_bytes(needed)}. " if flags else ""
    larger = hardware.smallest_slice_with(needed * hardware.devices)
    where = f"--topology {larger}" if larger else f"about {times} times the devices"
    return f"{tried}Try {where}, with --layout auto."
