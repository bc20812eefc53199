"""Everything that `mtf plan` reports, as plain data."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from mtf_lib.cluster.hardware import Hardware
from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import stacking
from mtf_lib.core.layout import STORED, Placement
from mtf_lib.core.step import Step
from mtf_lib.core.subgraph import is_product
from mtf_lib.core.variable import Role, Variable
from mtf_lib.jobs.steps import parameter_count
from mtf_lib.planning.advice import suggestion
from mtf_lib.planning.decoding import decoding_cost
from mtf_lib.planning.estimate import Estimate, estimate
from mtf_lib.planning.job import Job
from mtf_lib.planning.savings import Savings
from mtf_lib.system.progress import summarize_names

if TYPE_CHECKING:
    from mtf_lib.runners.xla.inspection import CompilerReport

FORMAT_VERSION = 1
_SECONDS_IN_A_DAY = 86_400
# A plan, or a part of one, as `mtf plan --json` prints it.
PlanRecord = dict[str, Any]


def _tensor_record(
    name: str, kind: str, shape: mtf.Shape, dtype: tf.DType, placement: Placement
) -> PlanRecord:
    """Describes one tensor: the axes that split each dimension, and its bytes on a device."""
    dims = [
        {"name": dim.name.removeprefix(STORED), "size": dim.size, "axes": list(axes)}
        for dim, axes in zip(shape, placement.split(shape), strict=True)
    ]
    size = math.prod(placement.slice_shape(shape)) * dtype.size
    return {"name": name, "kind": kind, "dimensions": dims, "bytes_per_device": size}


def _tensor_records(step: Step) -> list[PlanRecord]:
    """Describes the variables, the batch, and the result of each product in the forward pass."""
    graph = step.graph
    records = []

    def add(name: str, kind: str, tensor: mtf.Tensor | Variable) -> None:
        records.append(_tensor_record(name, kind, tensor.shape, tensor.dtype, graph.placement))

    for name, variable in step.variables.items():
        add(name, "optimizer state" if variable.role is Role.OPTIMIZER else "weight", variable)
    for name, tensor in step.inputs.items():
        if tensor.shape.dims:
            add(name, "input", tensor)
    for op in graph.operations + graph.nested:
        if is_product(op) and not hasattr(op, "body") and "/gradients" not in op.name:
            for name in stacking.members(op.name):
                add(name, "activation", op.outputs[0])
    return records


def merge_repeated(tensors: Sequence[PlanRecord]) -> list[PlanRecord]:
    """Merges the records of tensors that differ only in the numbers in their names.

    Those are the same tensor of each layer. A merged record has the bytes of one of them.
    """
    groups: dict[str, list[PlanRecord]] = {}
    for tensor in tensors:
        stem = "".join(letter for letter in tensor["name"] if not letter.isdigit())
        groups.setdefault(f"{stem} {tensor['dimensions']}", []).append(tensor)
    merged = []
    for group in groups.values():
        name = summarize_names(tensor["name"] for tensor in group)
        merged.append(group[0] | {"name": name})
    return merged


def _layout_record(cost: Estimate, hardware: Hardware) -> PlanRecord:
    """A mesh and a layout, with their estimated memory and time."""
    return {
        "mesh": str(cost.placement.mesh),
        "layout": str(cost.placement.layout),
        "bytes_per_device": cost.bytes,
        "fits": cost.bytes <= hardware.chip.memory,
        "step_seconds": cost.seconds,
        "bindings": cost.savings.bindings,
    }


def _estimated_record(cost: Estimate) -> PlanRecord:
    """The estimated memory by what it holds, and the traffic by kind of collective."""
    traffic_by_kind: Counter[str] = Counter()
    for (kind, _), size in cost.traffic.items():
        traffic_by_kind[kind] += size
    return {
        "bytes_per_device": cost.bytes,
        "memory": dict(cost.memory),
        "collective_bytes": dict(traffic_by_kind),
    }


def _compiled_record(report: "CompilerReport") -> PlanRecord:
    """The compiler's figures for memory and traffic."""
    return {
        "compiler": report.compiler,
        "bytes_per_device": report.total,
        "collective_bytes": report.traffic,
    }


def _axis_records(placement: Placement, hardware: Hardware) -> list[PlanRecord]:
    """The mesh's axes from the farthest devices to the closest, and which use the network."""
    return [
        {
            "name": axis,
            "size": placement.mesh.ways([axis]),
            "uses_network": hardware.group(placement, (axis,)).is_spread,
        }
        for axis in placement.axes_by_traffic
    ]


def _pipeline_records(step: Step) -> list[PlanRecord]:
    return [
        {
            "stack": pipeline.name,
            **asdict(pipeline.timetable),
            "idle_share": pipeline.timetable.idle_share,
            "layers_outside": pipeline.other_layers,
        }
        for pipeline in dict.fromkeys(step.graph.pipelines)
    ]


def _decoding_record(job: Job, placement: Placement, hardware: Hardware) -> PlanRecord | None:
    cost = decoding_cost(job, placement, hardware)
    if cost is None:
        return None
    return {
        "rows": cost.rows,
        "bytes_per_device": cost.bytes,
        "fits": cost.bytes <= hardware.chip.memory,
        "tokens_per_second": cost.rows / cost.seconds,
    }


def _collective_records(cost: Estimate) -> list[PlanRecord]:
    """The bytes and the time of each kind of collective on each set of axes, the largest first."""
    return [
        {
            "kind": kind,
            "axes": list(axes),
            "bytes": size,
            "seconds": cost.traffic_seconds[kind, axes],
        }
        for (kind, axes), size in cost.traffic.most_common()
    ]


def make_plan(
    job: Job,
    step: Step,
    hardware: Hardware,
    compiled: "CompilerReport | None" = None,
    runners_up: Sequence[Estimate] = (),
    savings: Savings = Savings(),
    steps: int = 0,
) -> PlanRecord:
    """Reports what a job's training `step` costs on `hardware`, and what to do if it does not fit.

    Args:
        compiled: A compiler's figures, which then decide whether it fits.
        runners_up: The next best layouts of a search.
        savings: What that search has changed in `job`.
        steps: How many the job is to take.
    """
    cost = replace(estimate(step, hardware), savings=savings)
    limit = hardware.chip.memory
    needed = compiled.total if compiled else cost.bytes
    fits = needed <= limit and not (compiled and compiled.refused)
    variable_bytes = cost.bytes - cost.working_bytes
    evaluation_bytes = variable_bytes + job.evaluation_bytes(cost.placement, hardware)
    # A compiler may refuse a step whose total is within the limit. It must then shrink anyway.
    advice = None if fits else suggestion(job, cost, max(needed, limit + 1), hardware)
    unit = job.objective.examples(job.model).count_names[0]
    tokens_in_a_row = job.data.sequence_length + (job.data.target_length or 0)
    batch = job.data.batch_size * (tokens_in_a_row if unit == "tokens" else 1)
    return {
        "format_version": FORMAT_VERSION,
        "topology": hardware.name,
        "devices": hardware.devices,
        "hosts": hardware.hosts,
        "slices": hardware.slices,
        **_layout_record(cost, hardware),
        "axes": _axis_records(cost.placement, hardware),
        "pipelines": _pipeline_records(step),
        "unit": unit,
        "tokens_per_second": batch / cost.seconds,
        "steps": steps,
        "days": steps * cost.seconds / _SECONDS_IN_A_DAY,
        "parameters": parameter_count(step.variables),
        "bytes_per_device": needed,
        "memory_limit": limit,
        "fits": fits,
        "suggestion": advice,
        "evaluation": {"bytes_per_device": evaluation_bytes, "fits": evaluation_bytes <= limit},
        "decoding": _decoding_record(job, cost.placement, hardware),
        "compiled": _compiled_record(compiled) if compiled else None,
        "estimated": _estimated_record(cost),
        "flops_per_device": cost.flops,
        "compute_seconds": cost.compute_seconds,
        "collectives": _collective_records(cost),
        "runners_up": [_layout_record(other, hardware) for other in runners_up],
        "tensors": _tensor_records(step),
    }
