"""What a compiler says of a program: its memory, and the collectives that it ended up with."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mtf_lib.core.layout import Axes
from mtf_lib.runners.xla import devices
from mtf_lib.runners.xla.executable import Executable
from mtf_lib.runners.xla.program import Program

_KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
_WIDTHS = {"pred": 1, "bf16": 2}


@dataclass(frozen=True)
class Compiled:
    """Bytes on one device.

    Attributes:
        traffic: By kind of collective, counted as in `planning.estimate`.
        arguments: The variables and the batch.
        refused: The compiler found it too large, and gave only the total.
    """

    compiler: str
    total: int
    traffic: dict[str, int]
    arguments: int = 0
    refused: bool = False


def _bytes(shapes: str) -> list[int]:
    return [
        math.prod(map(int, filter(None, sizes.split(","))))
        * (_WIDTHS.get(dtype) or int(re.sub(r"\D", "", dtype)) // 8)
        for dtype, sizes in re.findall(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]", shapes)
    ]


def _group_size(line: str) -> int:
    """Groups are written out, counted, or named as axes of a mesh: 'a', or a part, 'a':(1)2."""
    if named := re.search(r"replica_groups=mesh\[(.*?)\][^{]*\{(.*?)\}", line):
        sizes = dict(re.findall(r"'(.*?)'=(\d+)", named[1]))
        axes = re.findall(r"'(.*?)'(?::\(\d+\)(\d+))?", named[2])
        return math.prod(int(part or sizes[name]) for name, part in axes)
    listed = re.search(r"replica_groups=\{\{([\d,]+)", line)
    counted = re.search(r"replica_groups=\[\d+,(\d+)\]", line)
    return listed[1].count(",") + 1 if listed else int(counted[1]) if counted else 1


def traffic_in(hlo: str) -> dict[str, int]:
    """Reads compiled HLO. What is inside a loop counts once for each turn."""
    bodies = dict(re.findall(r"(?ms)^((?:ENTRY )?%?[\w.-]+) \([^\n]*\{$(.*?)^\}", hlo))
    totals = Counter[str]()

    def turns(line: str) -> int:
        if known := re.search(r'known_trip_count":\{"n":"(\d+)', line):
            return int(known[1])
        condition = re.findall(r"condition=(%?[\w.-]+)", line)
        limits = (
            re.findall(r"s32\[\]\S* constant\((\d+)\)", bodies[condition[0]]) if condition else []
        )
        return max(map(int, limits), default=1)

    def add(body: str, times: int) -> None:
        for line in body.splitlines():
            if found := re.search(rf" = (.*?) ({_KINDS})(-start)?\(", line):
                sizes, kind = _bytes(found[1]), found[2].replace("-", "_")
                # A start also gives its operands back, and a permutation some bookkeeping.
                if found[3] and kind != "all_reduce":
                    sizes = sizes[:1] if kind == "collective_permute" else sizes[len(sizes) // 2 :]
                ways = _group_size(line) if kind == "reduce_scatter" else 1
                totals[kind.removeprefix("collective_")] += sum(sizes) * ways * times
            for name in re.findall(r"\b(?:body|calls|to_apply)=(%?[\w.-]+)", line):
                add(bodies[name], times * turns(line))

    add(next(body for name, body in bodies.items() if name.startswith("ENTRY")), 1)
    return dict(totals)


def inspect(program: Program, by_traffic: Axes, chips: Sequence[Any] | None = None) -> Compiled:
    mesh = devices.arrange(program.mesh, by_traffic, chips)
    compiler = f"XLA for {mesh.devices.flat[0].platform.upper()}"
    try:
        compiled = Executable(program, mesh).compiled
    except RuntimeError as error:
        used = re.search(r"(?:Used |temporaries \()([\d.]+)([KMGT])", str(error))
        if "RESOURCE_EXHAUSTED" not in str(error) or not used:
            raise
        total = int(float(used[1]) * 1024 ** ("KMGT".index(used[2]) + 1))
        return Compiled(compiler, total, {}, refused=True)
    memory = compiled.memory_analysis()
    arguments, more = memory.argument_size_in_bytes, memory.temp_size_in_bytes
    more += memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Compiled(compiler, arguments + more, traffic_in(compiled.as_text()), arguments)
