"""Checks that a step fits a machine of CPUs, where Linux would kill the job without a word."""

from collections.abc import Iterable

import psutil

from mtf_lib.cluster import hardware
from mtf_lib.cluster.hardware import format_bytes
from mtf_lib.core.layout import DeviceMesh
from mtf_lib.runners.xla.executable import Executable
from mtf_lib.runners.xla.program import ArraySpec
from mtf_lib.system.errors import StepDoesNotFit, UserError
from mtf_lib.system.progress import log


def _shared_bytes(specs: Iterable[ArraySpec], mesh: DeviceMesh, devices: int) -> int:
    """What arrays take on a host with that many `devices`, if those share their equal slices."""
    return sum(
        spec.slice_bytes(mesh) * min(devices, mesh.ways(sum(spec.split, ()))) for spec in specs
    )


def _shortage(needed: int) -> str | None:
    """Words for needing that many bytes, unless the machine has them."""
    memory = hardware.machine_memory()
    if needed <= memory + psutil.swap_memory().total:
        return None
    return f"would need {format_bytes(needed)}, and this machine has {format_bytes(memory)}."


def check_weights_fit(specs: Iterable[ArraySpec], mesh: DeviceMesh, devices: int) -> None:
    """Refuses variables of which this host, with its `devices`, could not hold its part."""
    if shortage := _shortage(_shared_bytes(specs, mesh, devices)):
        raise UserError(
            f"The weights {shortage} Split them over more machines, or hold those that are not "
            "trained in fewer bits, with --weights."
        )


def check_step_fits(executable: Executable, devices: int) -> None:
    """Refuses a step that cannot fit, and warns of one for which too little is free just now."""
    program = executable.program
    sizes = executable.sizes
    updated = {spec.name for spec in program.updates}
    only_read = [spec for spec in program.variables if spec.name not in updated]
    own = sizes.temp_size_in_bytes + sizes.output_size_in_bytes
    needed = own * devices + _shared_bytes(only_read, program.mesh, devices)
    if shortage := _shortage(needed):
        raise StepDoesNotFit(program.name, shortage, needed // devices, devices)
    working = (own - sizes.alias_size_in_bytes) * devices
    free = psutil.virtual_memory().available
    if working > free:
        log.warning(
            "The %s step needs %s beside the weights, and only %s is free. It may be killed.",
            program.name,
            format_bytes(working),
            format_bytes(free),
        )
