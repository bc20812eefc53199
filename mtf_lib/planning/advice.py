"""What to change when a job does not fit."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mtf_lib.cluster.hardware import Hardware, in_words
from mtf_lib.core.layout import STORED, Layout, Placement
from mtf_lib.layers.stack import Stack
from mtf_lib.models.resnet import ResNet
from mtf_lib.moe.layer import MixtureOfExperts
from mtf_lib.planning.estimate import Estimate, estimate
from mtf_lib.planning.job import Job
from mtf_lib.system.errors import UserError

# A change that saves less is not worth its price.
_LEAST_SAVING = 0.05

# The most by which an estimate has been seen to miss a compiler's figure.
_SHORTFALL = 0.29
NARROW = f"Estimates can fall {_SHORTFALL:.0%} short, so check with --compile before you pay."

Change = tuple[str, Job, Placement]


def is_narrow(estimated: int, limit: int) -> bool:
    return (1 - _SHORTFALL) * limit < estimated <= limit


def _stacks(model: Any) -> dict[str, Stack]:
    fields = dataclasses.fields(model) if dataclasses.is_dataclass(model) else ()
    values = {field.name: getattr(model, field.name) for field in fields}
    return {name: x for name, x in values.items() if isinstance(x, Stack)}


def _caveat(before: Job, after: Job) -> str:
    sublayers = (x for stack in _stacks(after.model).values() for x in stack.sublayers)
    routes = any(isinstance(x, MixtureOfExperts) for x in sublayers)
    if after.update == before.update or not (routes or isinstance(after.model, ResNet)):
        return ""
    what = "routing" if routes else "batch norm"
    return f"Microbatches can change the results, since each has its own statistics for {what}. "


def _recomputed(job: Job, placement: Placement) -> Iterator[Change]:
    model: Any = job.model
    if stacks := {k: replace(x, recompute=True) for k, x in _stacks(model).items()}:
        yield (
            "--gin_param Stack.recompute=True",
            replace(job, model=replace(model, **stacks)),
            placement,
        )


def _stored_split(job: Job, placement: Placement) -> Iterator[Change]:
    rules = dict(placement.layout.rules)
    if axes := placement.axes("batch") + placement.axes("length"):
        layout = Layout(tuple((rules | {f"{STORED}d_model": axes}).items()))
        yield f"--layout {layout}", job, Placement(placement.mesh, layout)


def _in_microbatches(job: Job, placement: Placement) -> Iterator[Change]:
    rows = job.data.batch_size // placement.ways("batch")
    for count in range(job.update.microbatches + 1, rows + 1):
        if rows % count == 0:
            more = replace(job, update=replace(job.update, microbatches=count))
            yield f"--gin_param Update.microbatches={count}", more, placement


def suggestion(job: Job, found: Estimate, needed: int, hardware: Hardware) -> str:
    """Tries the ways to save memory, one on top of another. `needed` may be a compiler's figure."""
    placement, limit, flags = found.placement, hardware.chip.memory, []
    given, scale = job, needed / found.bytes
    for remedy in _stored_split, _recomputed, _in_microbatches:
        best = None
        for change in remedy(job, placement):
            with suppress(UserError):
                after = estimate(change[1].sketch(change[2]), hardware)
                if after.bytes * scale < max(needed * (1 - _LEAST_SAVING), limit):
                    best, needed = change, int(after.bytes * scale)
            if needed <= limit:
                break
        if best:
            flag, job, placement = best
            flags.append(flag)
        if needed <= limit:
            fit = f"It should fit, in about {in_words(needed)}, with: {' '.join(flags)}"
            return _caveat(given, job) + f"{NARROW} " * is_narrow(needed, limit) + fit
    times = 2 ** math.ceil(math.log2(needed / limit))
    tried = f"Even with {' '.join(flags)} it needs about {in_words(needed)}. " if flags else ""
    larger = hardware.holding(needed * hardware.devices)
    where = f"--topology {larger}" if larger else f"about {times} times the devices"
    return f"{tried}Try {where}, with --layout auto."
