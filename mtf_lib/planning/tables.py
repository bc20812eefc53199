"""A plan as tables, for the terminal and for the page."""

from dataclasses import dataclass

from tabulate import tabulate

from mtf_lib.cluster.hardware import format_bytes
from mtf_lib.planning.plan import PlanRecord, merge_repeated


@dataclass(frozen=True)
class ReportTable:
    """One table of a plan's report, with every cell as text. `headers` may be empty."""

    title: str
    headers: list[str]
    rows: list[list[str]]


def duration(seconds: float) -> str:
    """A time in seconds or milliseconds, such as '12.5 ms'."""
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def _as_flags(layout: PlanRecord) -> str:
    """The settings that a search has chosen beside a layout, as flags."""
    return " ".join(f"--gin_param {name}={x}" for name, x in layout["bindings"].items())


def _pipeline_text(pipeline: PlanRecord) -> str:
    text = "{stack}: {stages} stages, {rounds} round(s), {microbatches} microbatch(es)"
    return f"{text.format(**pipeline)}, {pipeline['idle_share']:.0%} idle"


def _summary(plan: PlanRecord) -> ReportTable:
    """The table of main figures, each with a word on how it was found."""

    def verdict(need: PlanRecord) -> str:
        """A step's bytes on a device against the memory limit, and whether they fit."""
        sizes = f"{format_bytes(need['bytes_per_device'])} of {format_bytes(plan['memory_limit'])}"
        return f"{sizes}: {'fits' if need['fits'] else 'DOES NOT FIT'}"

    compiled = plan["compiled"]
    rows = [
        ["Devices", f"{plan['topology']}, on {plan['hosts']} host(s)", ""],
        ["Mesh", plan["mesh"], ""],
        ["Layout", plan["layout"], ""],
        *([["With", _as_flags(plan), "chosen"]] if plan["bindings"] else []),
        *(["Pipeline", _pipeline_text(x), "counted"] for x in plan["pipelines"]),
        ["Parameters", f"{plan['parameters']:,}", "counted"],
        [
            "Memory a device",
            verdict(plan),
            f"compiled ({compiled['compiler']})" if compiled else "estimated",
        ],
        ["The same, to evaluate", verdict(plan["evaluation"]), "estimated"],
        ["FLOPs a device and step", f"{plan['flops_per_device']:.3g}", "counted"],
        ["Time a step", duration(plan["step_seconds"]), "estimated"],
        [f"{plan['unit'].capitalize()} a second", f"{plan['tokens_per_second']:,.0f}", "estimated"],
        [f"Days for {plan['steps']:,} steps", f"{plan['days']:.3g}", "estimated"],
    ]
    if decoding := plan["decoding"]:
        rows += [
            [f"Memory to decode {decoding['rows']:,} rows", verdict(decoding), "estimated"],
            ["Tokens decoded a second", f"{decoding['tokens_per_second']:,.0f}", "estimated"],
        ]
    return ReportTable("Plan", [], rows)


def _memory(plan: PlanRecord) -> ReportTable:
    """The table of what a device's memory holds at the peak."""
    estimated = plan["estimated"]
    rows = [[category, format_bytes(size)] for category, size in estimated["memory"].items()]
    rows.append(["in all", format_bytes(estimated["bytes_per_device"])])
    return ReportTable("Memory at the peak, estimated", [], rows)


def _traffic(plan: PlanRecord) -> ReportTable:
    """The table of each collective's bytes and time."""
    rows = [
        [
            collective["kind"],
            "+".join(collective["axes"]),
            format_bytes(collective["bytes"]),
            duration(collective["seconds"]),
        ]
        for collective in plan["collectives"]
    ]
    headers = ["Collective", "Axes", "Bytes, counted", "Time, estimated"]
    return ReportTable("Traffic of a device in a step", headers, rows)


def _compiled_traffic(plan: PlanRecord) -> ReportTable:
    """The table of each collective's bytes, as counted from the graph and as compiled.

    It has no rows if the step was not compiled.
    """
    counted = plan["estimated"]["collective_bytes"]
    compiled = plan["compiled"]["collective_bytes"] if plan["compiled"] else {}
    rows = []
    if compiled:
        for kind in counted | compiled:
            rows.append(
                [kind, format_bytes(counted.get(kind, 0)), format_bytes(compiled.get(kind, 0))]
            )
    headers = ["Collective", "Counted", "Compiled"]
    return ReportTable("The same in the compiled program", headers, rows)


def _runners_up(plan: PlanRecord) -> ReportTable:
    """The table of the next best layouts that a search found."""
    rows = []
    for layout in plan["runners_up"]:
        memory = format_bytes(layout["bytes_per_device"])
        if not layout["fits"]:
            memory += " (too much)"
        settings = f"{layout['layout']} {_as_flags(layout)}".strip()
        rows.append([duration(layout["step_seconds"]), memory, layout["mesh"], settings])
    return ReportTable("Runners-up, estimated", ["Time", "Memory", "Mesh", "Layout"], rows)


def _dimension_text(dimension: PlanRecord) -> str:
    """A dimension's name and size, and any axes that split it, such as 'heads=16/model'."""
    text = f"{dimension['name']}={dimension['size']}"
    if dimension["axes"]:
        text += f"/{'+'.join(dimension['axes'])}"
    return text


def _tensors(plan: PlanRecord) -> ReportTable:
    """The table of how weights, inputs and activations are split."""
    rows = [
        [
            tensor["name"],
            tensor["kind"],
            " ".join(map(_dimension_text, tensor["dimensions"])),
            format_bytes(tensor["bytes_per_device"]),
        ]
        for tensor in merge_repeated(plan["tensors"])
        if tensor["kind"] != "optimizer state"
    ]
    return ReportTable("Tensors", ["Name", "Kind", "Dimensions / axes", "Each, a device"], rows)


def tables(plan: PlanRecord) -> list[ReportTable]:
    """A plan's tables that have any rows, the summary first."""
    all_tables = [
        _summary(plan),
        _memory(plan),
        _traffic(plan),
        _compiled_traffic(plan),
        _runners_up(plan),
        _tensors(plan),
    ]
    return [table for table in all_tables if table.rows]


def as_text(plan: PlanRecord) -> str:
    """A plan for a terminal. The summary and any advice come last, where they stay in view."""
    sections = [
        f"{table.title}\n{tabulate(table.rows, table.headers, disable_numparse=True)}"
        for table in reversed(tables(plan))
    ]
    if plan["suggestion"]:
        sections.append(plan["suggestion"])
    return "\n\n".join(sections)
