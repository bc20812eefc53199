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
from mtf_lib.core.variable import Role
from mtf_lib.jobs.steps import parameter_count
from mtf_lib.planning.advice import suggestion
from mtf_lib.planning.estimate import Estimate, estimate
from mtf_lib.planning.job import Job
from mtf_lib.system.progress import summary

if TYPE_CHECKING:
    from mtf_lib.runners.xla.inspection import Compiled

FORMAT_VERSION = 1
Plan = dict[str, Any]


def _tensor(name: str, kind: str, shape: mtf.Shape, dtype: tf.DType, placement: Placement) -> Plan:
    dims = [
        {"name": dim.name.removeprefix(STORED), "size": dim.size, "axes": list(axes)}
        for dim, axes in zip(shape, placement.split(shape), strict=True)
    ]
    size = math.prod(placement.slice_shape(shape)) * dtype.size
    return {"name": name, "kind": kind, "dimensions": dims, "bytes_per_device": size}


def _tensors(step: Step) -> list[Plan]:
    """The variables, the batch, and the result of each product in the forward pass."""
    placement, graph = step.graph.placement, step.graph
    listed = [
        (name, "optimizer state" if x.role is Role.OPTIMIZER else "weight", x.shape, x.dtype)
        for name, x in step.variables.items()
    ]
    listed += [(name, "input", x.shape, x.dtype) for name, x in step.inputs.items() if x.shape.dims]
    listed += [
        (name, "activation", op.outputs[0].shape, op.outputs[0].dtype)
        for op in graph.operations + graph.nested
        if is_product(op) and not hasattr(op, "body") and "/gradients" not in op.name
        for name in stacking.members(op.name)
    ]
    return [_tensor(*fields, placement) for fields in listed]


def folded(tensors: Sequence[Plan]) -> list[Plan]:
    """Those that differ only in their numbers as one, with the bytes of one."""
    groups: dict[str, list[Plan]] = {}
    for x in tensors:
        stem = "".join(letter for letter in x["name"] if not letter.isdigit())
        groups.setdefault(f"{stem} {x['dimensions']}", []).append(x)
    return [alike[0] | {"name": summary(x["name"] for x in alike)} for alike in groups.values()]


def _brief(found: Estimate, hardware: Hardware) -> Plan:
    return {
        "mesh": str(found.placement.mesh),
        "layout": str(found.placement.layout),
        "bytes_per_device": found.bytes,
        "fits": found.bytes <= hardware.chip.memory,
        "step_seconds": found.seconds,
    }


def make_plan(
    job: Job,
    step: Step,
    hardware: Hardware,
    compiled: "Compiled | None" = None,
    runners_up: Sequence[Estimate] = (),
) -> Plan:
    found, limit = estimate(step, hardware), hardware.chip.memory
    needed = compiled.total if compiled else found.bytes
    by_kind = Counter[str]()
    for (kind, _), size in found.traffic.items():
        by_kind[kind] += size
    to_evaluate = (
        found.bytes - found.working_bytes + job.evaluation_bytes(found.placement, hardware)
    )
    fits = needed <= limit and not (compiled and compiled.refused)
    return {
        "format_version": FORMAT_VERSION,
        "topology": hardware.name,
        "devices": hardware.devices,
        **_brief(found, hardware),
        "parameters": parameter_count(step.variables),
        "bytes_per_device": needed,
        "memory_limit": limit,
        "fits": fits,
        "suggestion": None if fits else suggestion(job, found, max(needed, limit + 1), hardware),
        "evaluation": {"bytes_per_device": to_evaluate, "fits": to_evaluate <= limit},
        "compiled": compiled
        and {
            "compiler": compiled.compiler,
            "bytes_per_device": needed,
            "collective_bytes": compiled.traffic,
        },
        "estimated": {
            "bytes_per_device": found.bytes,
            "memory": dict(found.memory),
            "collective_bytes": dict(by_kind),
        },
        "flops_per_device": found.flops,
        "compute_seconds": found.compute_seconds,
        "collectives": [
            {
                "kind": kind,
                "axes": list(axes),
                "bytes": size,
                "seconds": found.traffic_seconds[kind, axes],
            }
            for (kind, axes), size in found.traffic.most_common()
        ],
        "runners_up": [_brief(x, hardware) for x in runners_up],
        "tensors": _tensors(step),
    }
