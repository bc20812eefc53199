"""A step's memory, arithmetic, traffic and time, without a compiler."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from mtf_lib.cluster.hardware import Hardware
from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.layout import Axes, Placement
from mtf_lib.core.step import Step
from mtf_lib.core.variable import Role
from mtf_lib.core.work import Task, Value, Work, work_of

WEIGHTS, STATE = "weights", "optimizer state"
ACTIVATIONS, GRADIENTS = "activations", "gradients and copies of weights"
SLACK = "the compiler's slack"
# Transposed copies and gaps between buffers, as a share of what a step holds beside its variables.
_SLACK_SHARE = 0.15

Collective = tuple[str, Axes]


@dataclass
class Estimate:
    """For one device and one step.

    Attributes:
        memory: Bytes at the peak, by what they hold.
        traffic: For each kind of collective and its axes, the larger of the bytes that a device
            gives and gets, added up over the calls.
    """

    placement: Placement
    memory: Counter[str] = field(default_factory=Counter)
    flops: int = 0
    traffic: Counter[Collective] = field(default_factory=Counter)
    traffic_seconds: dict[Collective, float] = field(default_factory=dict)
    compute_seconds: float = 0.0

    @property
    def bytes(self) -> int:
        return self.memory.total()

    @property
    def working_bytes(self) -> int:
        """Those that are free again between steps."""
        return self.bytes - self.memory[WEIGHTS] - self.memory[STATE]

    @property
    def seconds(self) -> float:
        """Traffic is not taken to overlap with computing."""
        return self.compute_seconds + sum(self.traffic_seconds.values())


def _buffers(work: Work) -> dict[Value, frozenset[Value]]:
    """What has to be in memory for each result to be read: itself, or what it is fused with.

    A cheap result is computed afresh by each of its readers, unless one of them needs it whole, as
    a product does, or it is smaller than what it is made of.
    """
    readers: dict[Value, list[str]] = {x: ["output"] for x in work.outputs}
    for task in work.tasks:
        for x in dict.fromkeys(task.inputs):
            readers.setdefault(x, []).append(task.kind)
    buffers: dict[Value, frozenset[Value]] = {}
    for task in work.tasks:
        sources = frozenset(y for x in task.inputs for y in buffers.get(x, [x]))
        for x in task.outputs:
            kinds = readers.get(x, [])
            worth_keeping = len(kinds) > 1 and x.size < sum(
                y.size for y in sources if x.size <= 2 * y.size
            )
            fused = task.kind == "cheap" and set(kinds) <= {"cheap", "pass"} and not worth_keeping
            buffers[x] = sources if fused or task.kind == "same" else frozenset([x])
    return buffers


def _by_use(values: Collection[Value]) -> Counter[str]:
    sizes = Counter[str]()
    for x in values:
        sizes[ACTIVATIONS if x.per_row else GRADIENTS] += x.size
    return sizes


def _account(
    work: Work, times: int, in_place: Collection[Value], hardware: Hardware, total: Estimate
) -> Counter[str]:
    """Adds `work` to `total`, and gives its peak. `in_place` overwrite what is there already."""
    buffers = _buffers(work)
    written = {x for x, parts in buffers.items() if x in parts}
    last_use: dict[Value, int] = {}
    steps: list[tuple[Task, list[Value], set[Value]]] = []
    for task in work.tasks:
        made = [x for x in task.outputs if x in written]
        total.flops += task.flops * times
        if not made:
            continue
        read = {y for x in task.inputs for y in buffers.get(x, [x])}
        last_use |= dict.fromkeys([*read, *made], len(steps))
        steps.append((task, made, read))
        if task.axes:
            key, ways = (task.kind, task.axes), total.placement.mesh.ways(task.axes)
            seconds = hardware.collective_seconds(task.kind, task.sent, ways) * times
            total.traffic[key] += task.sent * times
            total.traffic_seconds[key] = total.traffic_seconds.get(key, 0) + seconds
        elif task.body is None:
            moved, wide = sum(x.size for x in (*read, *made)), made[0].dtype.size > 2
            total.compute_seconds += hardware.compute_seconds(task.flops, moved, wide) * times
    last_use |= {y: len(steps) for x in work.outputs for y in buffers.get(x, [x])}

    live, peak, counted = Counter[str](), Counter[str](), written - set(in_place)
    for number, (task, made, read) in enumerate(steps):
        ending = [x for x in (*read, *made) if last_use[x] == number and x in counted]
        live += _by_use([x for x in made if x in counted])
        now = live
        if task.body:
            now = live + _account(task.body, times * task.turns, task.body.outputs, hardware, total)
        elif task.kind in ("cheap", "all_reduce"):  # Its result can take the place of an input.
            now = live - _by_use([x for x in ending if x in read and x.size == made[0].size][:1])
        peak = max(peak, now.copy(), key=Counter.total)
        live -= _by_use(ending)
    return peak


def estimate(step: Step, hardware: Hardware) -> Estimate:
    def fuses(query: mtf.Tensor) -> bool:
        on = {"cuda": query.dtype.size == 2, "tpu": query.shape[1].size % 128 == 0}
        return on.get(hardware.chip.platform, False)

    placement, work = step.graph.placement, work_of(step, fuses)
    total = Estimate(placement)
    for x in step.held.values():
        size = math.prod(placement.slice_shape(x.shape)) * x.dtype.size
        total.memory[STATE if x.role is Role.OPTIMIZER else WEIGHTS] += size
    working = _account(work, 1, work.outputs[len(step.outputs) :], hardware, total)
    total.memory += working + Counter({SLACK: int(working.total() * _SLACK_SHARE)})
    return total
