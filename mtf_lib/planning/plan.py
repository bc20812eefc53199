"""Everything that `mtf plan` reports, as plain data."""

import math
from collections import Counter
from collections.abc import Sequence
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
from mtf_lib.planning.estimate import Estimate, estimate
from mtf_lib.planning.job import Job
from mtf_lib.system.progress import summarize_names

if TYPE_CHECKING:
    from mtf_lib.runners.xla.inspection import CompilerReport

FORMAT_VERSION = 1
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
) -> PlanRecord:
    """Reports what a job's training `step` costs on `hardware`, and what to do if it does not fit.

    Args:
        compiled: A compiler's figures, which then decide whether it fits.
        runners_up: The next best layouts of a search.
    """
    cost = estimate(step, hardware)
    limit = hardware.chip.memory
    needed = compiled.total if compiled else cost.bytes
    fits = needed <= limit and not (compiled and compiled.refused)
    variable_bytes = cost.bytes - cost.working_bytes
    evaluation_bytes = variable_bytes + job.evaluation_bytes(cost.placement, hardware)
    # A compiler may refuse a step whose total is within the limit. It must then shrink anyway.
    advice = None if fits else suggestion(job, cost, max(needed, limit + 1), hardware)
    return {
        "format_version": FORMAT_VERSION,
        "topology": hardware.name,
        "devices": hardware.devices,
        **_layout_record(cost, hardware),
        "parameters": parameter_count(step.variables),
        "bytes_per_device": needed,
        "memory_limit": limit,
        "fits": fits,
        "suggestion": advice,
        "evaluation": {"bytes_per_device": evaluation_bytes, "fits": evaluation_bytes <= limit},
        "compiled": _compiled_record(compiled) if compiled else None,
        "estimated": _estimated_record(cost),
        "flops_per_device": cost.flops,
        "compute_seconds": cost.compute_seconds,
        "collectives": _collective_records(cost),
        "runners_up": [_layout_record(other, hardware) for other in runners_up],
        "tensors": _tensor_records(step),
    }
