"""Counts the bytes that collectives move, in the text of a compiled HLO program."""

import math
import re
from collections import Counter
from collections.abc import Mapping

# "NAME (parameters) -> result {", its instructions on a line each, and a "}" on a line of its own.
_COMPUTATION = re.compile(r"(?ms)^((?:ENTRY )?%?[\w.-]+) \([^\n]*\{$(.*?)^\}")
_KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
_COLLECTIVE = re.compile(rf" = (?P<result_type>.*?) (?P<kind>{_KINDS})(?P<start>-start)?\(")
# The first number in a type's name, as in 's4' or 'f8e4m3fn', is its bits. A 'pred' takes a byte.
_ARRAY_TYPE = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLED_COMPUTATION = re.compile(r"\b(?:body|calls|to_apply)=(%?[\w.-]+)")


def _array_bytes(result_type: str) -> list[int]:
    """The size of each array in a type such as '(f32[8,4], s32[])'."""
    sizes = []
    for bits, dimensions in _ARRAY_TYPE.findall(result_type):
        shape = [int(size) for size in dimensions.split(",") if size]
        sizes.append(math.ceil(math.prod(shape) * int(bits or 8) / 8))
    return sizes


def _group_size(instruction: str) -> int:
    """How many devices take part in a collective together. XLA writes that in three ways."""
    # As axes of a mesh: mesh['a'=2,'b'=4] {'a','b':(1)2}, where the 2 is a part of the axis.
    named = re.search(r"replica_groups=mesh\[(?P<mesh>.*?)\][^{]*\{(?P<axes>.*?)\}", instruction)
    if named:
        axis_sizes = dict(re.findall(r"'(.*?)'=(\d+)", named["mesh"]))
        axes = re.findall(r"'(.*?)'(?::\(\d+\)(\d+))?", named["axes"])
        return math.prod(int(part_size or axis_sizes[name]) for name, part_size in axes)
    # As lists of devices: {{0,1},{2,3}}.
    listed = re.search(r"replica_groups=\{\{(?P<first_group>[\d,]+)", instruction)
    if listed:
        return len(listed["first_group"].split(","))
    # As the number of groups and their size: [2,4].
    counted = re.search(r"replica_groups=\[\d+,(?P<size>\d+)\]", instruction)
    return int(counted["size"]) if counted else 1


def _collective_traffic(instruction: str) -> dict[str, int]:
    """The bytes that one instruction moves, under its kind. Empty if it is no collective."""
    match = _COLLECTIVE.search(instruction)
    if not match:
        return {}
    kind = match["kind"].removeprefix("collective-").replace("-", "_")
    sizes = _array_bytes(match["result_type"])
    # The start of an asynchronous one also returns its operands, and a permutation's some more.
    if match["start"] and kind == "permute":
        sizes = sizes[:1]
    elif match["start"] and kind != "all_reduce":
        sizes = sizes[len(sizes) // 2 :]
    if kind == "reduce_scatter":  # Its operand counts, which is larger than its result.
        return {kind: sum(sizes) * _group_size(instruction)}
    return {kind: sum(sizes)}


def _trip_count(instruction: str, computations: Mapping[str, str]) -> int:
    """How often an instruction runs what it calls: a loop's number of iterations, or 1."""
    known = re.search(r'known_trip_count":\{"n":"(?P<count>\d+)', instruction)
    if known:
        return int(known["count"])
    condition = re.search(r"condition=(?P<name>%?[\w.-]+)", instruction)
    if not condition:
        return 1
    # The largest integer in the loop's condition is taken to be its limit. One with none runs as
    # often as the data asks, as the further rounds of dropless experts do. A plan counts none.
    constants = re.findall(r"s32\[\]\S* constant\((\d+)\)", computations[condition["name"]])
    return max(map(int, constants), default=0)


def traffic_in(hlo: str) -> dict[str, int]:
    """The bytes that a device moves in one run of a program, by kind of collective.

    What is inside a loop counts once for each iteration.
    """
    computations = dict(_COMPUTATION.findall(hlo))
    totals: Counter[str] = Counter()

    def add_traffic(name: str, repeats: int) -> None:
        """Adds the bytes of a computation that runs `repeats` times, and of those it calls."""
        for instruction in computations[name].splitlines():
            for kind, size in _collective_traffic(instruction).items():
                totals[kind] += size * repeats
            for called in _CALLED_COMPUTATION.findall(instruction):
                add_traffic(called, repeats * _trip_count(instruction, computations))

    entry = next(name for name in computations if name.startswith("ENTRY"))
    add_traffic(entry, repeats=1)
    return dict(totals)
