"""A step's memory, arithmetic, traffic and time, without a compiler."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mtf_lib.cluster.chips import Chip
from mtf_lib.cluster.hardware import Hardware
from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.fused_attention import AttentionRule
from mtf_lib.core.layout import Axes, Placement
from mtf_lib.core.step import Step
from mtf_lib.core.variable import Role
from mtf_lib.core.work import Instruction, Value, Work, work_of
from mtf_lib.planning.savings import Savings

# What a device's memory holds, as reports name it.
WEIGHTS = "weights"
STATE = "optimizer state"
ACTIVATIONS = "activations"
GRADIENTS = "gradients and copies of weights"
SLACK = "the compiler's slack"
# Transposed copies and gaps between buffers, as a share of what a step holds beside its variables.
_SLACK_SHARE = 0.15

# A kind of collective, such as 'all_reduce', and the mesh axes that it runs over.
Collective = tuple[str, Axes]


@dataclass
class Estimate:
    """What one step costs one device under a placement, in memory, arithmetic, traffic and time.

    Attributes:
        memory: Bytes at the peak, by what they hold.
        traffic: For each kind of collective and its axes, the larger of the bytes that a device
            gives and gets, added up over the calls.
        savings: What a search has changed in the job, to make it fit.
    """

    placement: Placement
    memory: Counter[str] = field(default_factory=Counter)
    flops: int = 0
    traffic: Counter[Collective] = field(default_factory=Counter)
    traffic_seconds: dict[Collective, float] = field(default_factory=dict)
    compute_seconds: float = 0.0
    savings: Savings = Savings()

    @property
    def bytes(self) -> int:
        """All the memory that is in use at the peak."""
        return self.memory.total()

    @property
    def working_bytes(self) -> int:
        """The memory that is free again between steps: all but weights and optimizer state."""
        return self.bytes - self.memory[WEIGHTS] - self.memory[STATE]

    @property
    def seconds(self) -> float:
        """The time of a step. Traffic is not taken to overlap with computing."""
        return self.compute_seconds + sum(self.traffic_seconds.values())


# For each result of an instruction, the results that must be in memory for it to be read.
_Buffers = dict[Value, frozenset[Value]]


class _Kernel(NamedTuple):
    """An instruction that is left once a compiler has fused cheap ones into their readers."""

    instruction: Instruction
    reads: set[Value]
    writes: list[Value]


def _buffers_behind(values: Iterable[Value], buffers: _Buffers) -> set[Value]:
    """The results that must be in memory for all of `values` to be read.

    `buffers` maps a result that is fused, and so never stored, to those that it is computed from.
    """
    return {buffer for value in values for buffer in buffers.get(value, [value])}


def _is_fused(
    instruction: Instruction, result: Value, sources: Collection[Value], reader_kinds: list[str]
) -> bool:
    """Whether a compiler would recompute a result from `sources` in each reader, and not store it.

    `reader_kinds` has the kind of each instruction that reads it. A 'cheap' result, such as an
    elementwise one, is fused unless a reader needs it whole, as a matrix product does, or it has
    several readers and is smaller than its sources.
    """
    if instruction.kind != "cheap" or not set(reader_kinds) <= {"cheap", "pass"}:
        return False
    # Much smaller sources, such as a bias, are not counted.
    source_bytes = sum(source.size for source in sources if result.size <= 2 * source.size)
    is_worth_storing = len(reader_kinds) > 1 and result.size < source_bytes
    return not is_worth_storing


def _find_buffers(work: Work) -> _Buffers:
    """Predicts a compiler's fusion of `work`, one device's instructions, to estimate memory.

    Maps each result to the buffers that reading it needs: itself if stored, or else its sources.
    """
    reader_kinds: dict[Value, list[str]] = {output: ["output"] for output in work.outputs}
    for instruction in work.instructions:
        for value in set(instruction.inputs):
            reader_kinds.setdefault(value, []).append(instruction.kind)
    buffers: _Buffers = {}
    for instruction in work.instructions:
        sources = frozenset(_buffers_behind(instruction.inputs, buffers))
        is_barrier = instruction.kind == "same"
        for result in instruction.outputs:
            if is_barrier or _is_fused(instruction, result, sources, reader_kinds.get(result, [])):
                buffers[result] = sources
            else:
                buffers[result] = frozenset([result])
    return buffers


def _kernels(work: Work, buffers: _Buffers) -> list[_Kernel]:
    """The instructions that store a result, in order, with the buffers that each one uses.

    `work` is one device's program, and `buffers` maps each result to the stored ones that reading
    it needs. The instructions that are left out are fused into their readers.
    """
    kernels = []
    for instruction in work.instructions:
        writes = [result for result in instruction.outputs if result in buffers[result]]
        if writes:
            kernels.append(
                _Kernel(instruction, _buffers_behind(instruction.inputs, buffers), writes)
            )
    return kernels


def _bytes_by_category(values: Iterable[Value]) -> Counter[str]:
    """Adds up the sizes of values, as activations and as gradients."""
    sizes: Counter[str] = Counter()
    for value in values:
        category = ACTIVATIONS if value.per_row else GRADIENTS
        sizes[category] += value.size
    return sizes


def _slowdown(instruction: Instruction, chip: Chip) -> float:
    """How many times longer an instruction's arithmetic takes than it would in bfloat16."""
    if instruction.is_eight_bit:
        return chip.eight_bit_slowdown
    is_float32 = instruction.flops and instruction.inputs[0].dtype.size > 2
    return chip.float32_slowdown if is_float32 else 1


def _add_time_and_traffic(
    total: Estimate, kernel: _Kernel, repeats: int, hardware: Hardware
) -> None:
    """Adds to `total` the cost of running a collective or a computation `repeats` times."""
    instruction = kernel.instruction
    if instruction.axes and repeats:
        collective = instruction.kind, instruction.axes
        group = hardware.group(total.placement, instruction.axes)
        seconds = hardware.collective_seconds(instruction.kind, instruction.sent, group) * repeats
        total.traffic[collective] += instruction.sent * repeats
        total.traffic_seconds[collective] = total.traffic_seconds.get(collective, 0) + seconds
    elif instruction.body is None:  # A loop costs only what its body does.
        moved_bytes = sum(buffer.size for buffer in (*kernel.reads, *kernel.writes))
        slowdown = _slowdown(instruction, hardware.chip)
        seconds = hardware.compute_seconds(instruction.flops, moved_bytes, slowdown)
        total.compute_seconds += seconds * repeats


def _overwritten_input(kernel: _Kernel, freed: list[Value]) -> list[Value]:
    """The input whose memory a kernel reuses for its result, out of those `freed` by it, if any."""
    if kernel.instruction.kind in ("cheap", "all_reduce"):
        for buffer in freed:
            if buffer in kernel.reads and buffer.size == kernel.writes[0].size:
                return [buffer]
    return []


def _simulate(
    work: Work, repeats: int, in_place: Collection[Value], hardware: Hardware, total: Estimate
) -> Counter[str]:
    """Adds `repeats` runs of `work`, one device's instructions, to the costs in `total`.

    Those are FLOPs, traffic and time. Returns the bytes in use at the peak, by category. The
    results `in_place` take none, since they overwrite a variable or the state of a loop.
    """
    buffers = _find_buffers(work)
    kernels = _kernels(work, buffers)
    total.flops += sum(instruction.flops for instruction in work.instructions) * repeats
    last_use: dict[Value, int] = {}
    for number, kernel in enumerate(kernels):
        _add_time_and_traffic(total, kernel, repeats, hardware)
        last_use |= dict.fromkeys([*kernel.reads, *kernel.writes], number)
    last_use |= dict.fromkeys(_buffers_behind(work.outputs, buffers), len(kernels))

    allocated = {buffer for kernel in kernels for buffer in kernel.writes} - set(in_place)
    live: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for number, kernel in enumerate(kernels):
        instruction, reads, writes = kernel
        freed = [
            buffer
            for buffer in (*reads, *writes)
            if last_use[buffer] == number and buffer in allocated
        ]
        live += _bytes_by_category(buffer for buffer in writes if buffer in allocated)
        if instruction.body:
            in_use = live + _simulate(
                instruction.body,
                repeats * instruction.iterations,
                instruction.body.outputs,
                hardware,
                total,
            )
        else:
            in_use = live - _bytes_by_category(_overwritten_input(kernel, freed))
        peak = max(peak, in_use, key=Counter.total)
        live -= _bytes_by_category(freed)
    return peak


def estimate(step: Step, hardware: Hardware) -> Estimate:
    """Estimates what a step costs each device of `hardware`, from the step's graph alone."""

    def has_attention_kernel(query: mtf.Tensor, rule: AttentionRule) -> bool:
        """Whether the chip fuses this attention: a GPU in 16 bits or blocks of 64, a TPU of 128."""
        length = query.shape[1]
        if hardware.chip.platform == "cuda":
            has_window = bool(rule.window and rule.window < length.size)
            suits_triton = length.size % 64 == 0 and not has_window
            return rule.cap is None and (query.dtype.size == 2 or suits_triton)
        return hardware.chip.platform == "tpu" and length.size % 128 == 0

    if step.graph.precision.fast_float32:
        chip = replace(hardware.chip, float32_slowdown=hardware.chip.fast_float32_slowdown)
        hardware = replace(hardware, chip=chip)
    if step.graph.precision.products == "fp8" and not hardware.chip.has_fp8:
        hardware = replace(hardware, chip=replace(hardware.chip, eight_bit_slowdown=1))
    placement = step.graph.placement
    work = work_of(step, has_attention_kernel)
    total = Estimate(placement)
    for variable in step.held.values():
        category = STATE if variable.role is Role.OPTIMIZER else WEIGHTS
        total.memory[category] += placement.slice_bytes(variable)
    updates = work.outputs[len(step.outputs) :]
    working = _simulate(work, repeats=1, in_place=updates, hardware=hardware, total=total)
    total.memory += working + Counter({SLACK: int(working.total() * _SLACK_SHARE)})
    return total
