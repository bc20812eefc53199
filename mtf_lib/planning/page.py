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
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; width: 100% }
td, th { text-align: left !important; padding: .2em .8em .2em 0; border-bottom: 1px solid #ddd }
td, li, p, h1 { overflow-wrap: anywhere }
.bar { display: flex; height: 1.8em; background: #eee }
.key { display: inline-block; width: .8em; height: .8em; margin-right: .4em }
.advice { border-left: 4px solid #ee6677; padding: .4em .8em; background: #fdf0f2 }
ul { list-style: none; padding: 0 }
.hosts, .host { display: flex; flex-wrap: wrap; gap: 4px }
.host { gap: 2px; padding: 3px; border: 1px solid #889; border-radius: 4px }
.slice { margin-bottom: .8em }
.device { width: 10px; height: 10px; background: #ccd; border-radius: 2px }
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


def _devices(plan: PlanRecord) -> list[str]:
    """A square for each device. Those that share an axis with the first have that axis's colour."""
    mesh = DeviceMesh(tuple((axis["name"], axis["size"]) for axis in plan["axes"]))
    colours = {0: "#000"}
    for number, size in enumerate(mesh.sizes):
        stride = math.prod(mesh.sizes[number + 1 :])
        colours |= dict.fromkeys(range(stride, size * stride, stride), _colour(number))
    styles = {device: f' style="background:{colour}"' for device, colour in colours.items()}
    return [f'<div class="device"{styles.get(device, "")}></div>' for device in range(mesh.size)]


def _grouped(parts: list[str], count: int, kind: str) -> list[str]:
    """Wraps runs of `parts` in `count` elements of the class `kind`."""
    size = math.ceil(len(parts) / count)
    runs = (parts[start : start + size] for start in range(0, len(parts), size))
    return [f'<div class="{kind}">{"".join(run)}</div>' for run in runs]


def _mesh_figure(plan: PlanRecord) -> str:
    """Every host with its devices, and a legend that says what each axis splits and crosses."""
    layout = Layout.parse(plan["layout"])
    network = "slices" if plan["slices"] > 1 else "hosts"
    labels = []
    for axis in plan["axes"]:
        dimensions = [dimension for dimension, axes in layout.rules if axis["name"] in axes]
        links = f"over the network between {network}" if axis["uses_network"] else "on fast links"
        labels.append(
            f"{axis['name']}, {axis['size']} ways, {links}: {', '.join(dimensions) or 'idle'}"
        )
    hosts = _grouped(_devices(plan), plan["hosts"], "host")
    drawing = "".join(_grouped(hosts, plan["slices"], "slice hosts"))
    return (
        "<p>A frame is a host. The black device talks to those in colour, along each axis.</p>"
        f'<div role="img" aria-label="The mesh">{drawing}</div>{_legend(labels)}'
    )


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
