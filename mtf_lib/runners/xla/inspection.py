"""What a compiler says of a program: its memory, and the collectives that it ended up with."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mtf_lib.core.layout import Axes
from mtf_lib.runners.xla import devices
from mtf_lib.runners.xla.executable import Executable
from mtf_lib.runners.xla.hlo_traffic import traffic_in
from mtf_lib.runners.xla.program import Program

_UNIT_BYTES = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


@dataclass(frozen=True)
class CompilerReport:
    """A compiler's figures for a program, in bytes on one device.

    Attributes:
        total: All the memory that it needs.
        traffic: By kind of collective, counted as in `planning.estimate`.
        arguments: The memory of the variables and the batch.
        refused: The compiler found it too large, and gave only the total.
    """

    compiler: str
    total: int
    traffic: dict[str, int]
    arguments: int = 0
    refused: bool = False


def _bytes_in_refusal(message: str) -> int | None:
    """The memory that a compiler's out-of-memory error asks for. None for any other error."""
    used = re.search(r"(?:Used |temporaries \()(?P<number>[\d.]+)(?P<unit>[KMGT])", message)
    if "RESOURCE_EXHAUSTED" not in message or not used:
        return None
    return int(float(used["number"]) * _UNIT_BYTES[used["unit"]])


def inspect(
    program: Program, by_traffic: Axes, chips: Sequence[Any] | None = None
) -> CompilerReport:
    """Compiles a step's `program`, and reports a device's memory and the collectives' traffic.

    `chips` are the JAX devices to compile for, by default this machine's. `by_traffic` lists the
    mesh's axes by how much they communicate, the busiest last.
    """
    mesh = devices.arrange(program.mesh, by_traffic, chips)
    compiler = f"XLA for {mesh.devices.flat[0].platform.upper()}"
    try:
        compiled = Executable(program, mesh).compiled
    except RuntimeError as error:
        needed = _bytes_in_refusal(str(error))
        if needed is None:
            raise
        return CompilerReport(compiler, needed, traffic={}, refused=True)
    memory = compiled.memory_analysis()
    arguments = memory.argument_size_in_bytes
    # An output that overwrites an argument takes no memory of its own.
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    total = arguments + memory.temp_size_in_bytes + outputs
    return CompilerReport(compiler, total, traffic_in(compiled.as_text()), arguments)
