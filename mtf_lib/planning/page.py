"""A plan as one HTML file, with no script and nothing to fetch."""

import math
from collections.abc import Iterable, Mapping
from html import escape

from tabulate import tabulate

from mtf_lib.cluster.hardware import format_bytes
from mtf_lib.core.layout import DeviceMesh, Layout
from mtf_lib.planning.plan import PlanRecord
from mtf_lib.planning.tables import ReportTable, duration, tables

_COLOURS = ("#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377", "#999999")
# A longer axis is drawn as its first devices and a gap.
_MOST_DRAWN_ON_AN_AXIS = 32
_MOST_DRAWN_IN_ALL = 1024
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; display: block; overflow-x: auto }
td, th { text-align: left !important; padding: .2em 1.2em .2em 0; border-bottom: 1px solid #ddd }
.bar { display: flex; height: 1.8em; background: #eee }
.key { display: inline-block; width: .8em; height: .8em; margin-right: .4em }
.advice { border-left: 4px solid #ee6677; padding: .4em .8em; background: #fdf0f2 }
ul { list-style: none; padding: 0 }
.axis { display: inline-flex; gap: 2px; padding: 3px; border: 2px solid; border-radius: 4px }
.device { width: 12px; height: 12px; background: #556; border-radius: 2px }
.mesh { overflow-x: auto }
.gap { line-height: 12px }
"""


def _legend(labels: Iterable[str]) -> str:
    """An HTML list of labels, each beside a square of its colour."""
    items = (
        f'<li><span class="key" style="background:{_colour(number)}"></span>{escape(label)}</li>'
        for number, label in enumerate(labels)
    )
    return f"<ul>{''.join(items)}</ul>"


def _colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def _bar(parts: Mapping[str, float], whole: float) -> str:
    """A bar that shows each labelled part as its share of `whole`, and its legend."""
    segments = (
        f'<div style="width:{100 * amount / whole:.2f}%;background:{_colour(number)}"></div>'
        for number, amount in enumerate(parts.values())
    )
    return f'<div class="bar">{"".join(segments)}</div>{_legend(parts)}'


def _mesh_drawing(mesh: DeviceMesh) -> str:
    """Nested frames, one for each axis, around a square for each device."""
    drawing = '<div class="device"></div>'
    if not mesh.axes:
        return drawing
    even_share = int(_MOST_DRAWN_IN_ALL ** (1 / len(mesh.axes)))
    most_drawn = max(2, min(_MOST_DRAWN_ON_AN_AXIS, even_share))
    # Frames run across and down by turns, and the longest axis runs across.
    longest_axis = mesh.sizes.index(max(mesh.sizes))
    for axis, size in reversed(list(enumerate(mesh.sizes))):
        inside = drawing * min(size, most_drawn)
        if size > most_drawn:
            inside += '<div class="gap">&hellip;</div>'
        direction = "row" if axis % 2 == longest_axis % 2 else "column"
        style = f"border-color:{_colour(axis)};flex-direction:{direction}"
        drawing = f'<div class="axis" style="{style}">{inside}</div>'
    return drawing


def _mesh_figure(plan: PlanRecord) -> str:
    """A drawing of the mesh, with a legend that says which dimensions each axis splits."""
    mesh = DeviceMesh.parse(plan["mesh"])
    layout = Layout.parse(plan["layout"])
    labels = []
    for axis, size in mesh.axes:
        dimensions = [dimension for dimension, axes in layout.rules if axis in axes]
        labels.append(f"{axis}, {size} ways: {', '.join(dimensions) or 'idle'}")
    drawing = _mesh_drawing(mesh)
    return f'<div class="mesh" role="img" aria-label="The mesh">{drawing}</div>{_legend(labels)}'


def _memory_bar(plan: PlanRecord) -> str:
    """A bar of what a device's memory holds at the peak."""
    estimated = plan["estimated"]
    parts = {f"{name}: {format_bytes(size)}": size for name, size in estimated["memory"].items()}
    return _bar(parts, whole=max(plan["memory_limit"], estimated["bytes_per_device"]))


def _time_bar(plan: PlanRecord) -> str:
    """A bar of a step's time: computing, and then each collective."""
    parts = {f"computing: {duration(plan['compute_seconds'])}": plan["compute_seconds"]}
    for collective in plan["collectives"]:
        name = f"{collective['kind']} over {'+'.join(collective['axes'])}"
        seconds = collective["seconds"]
        parts[f"{name}: {format_bytes(collective['bytes'])}, {duration(seconds)}"] = seconds
    return _bar(parts, whole=math.fsum(parts.values()))


def _table_html(table: ReportTable) -> str:
    body = tabulate(table.rows, table.headers, "html", disable_numparse=True)
    return f"<h2>{escape(table.title)}</h2>{body}"


def as_page(plan: PlanRecord) -> str:
    """The HTML of a plan: its summary, figures of its mesh, memory and time, and its tables."""
    summary, *other_tables = map(_table_html, tables(plan))
    advice = f'<p class="advice">{escape(plan["suggestion"])}</p>' if plan["suggestion"] else ""
    title = escape(f"{plan['parameters']:,} parameters on {plan['topology']}")
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title><style>{_STYLE}</style>
<h1>{title}</h1>{advice}{summary}
<h2>The mesh</h2>{_mesh_figure(plan)}
<h2>Where a device's {format_bytes(plan["memory_limit"])} go, estimated</h2>
{_memory_bar(plan)}
<h2>Where a step's time goes, estimated</h2>{_time_bar(plan)}
{"".join(other_tables)}
</html>
"""
