"""Checks that a step fits a machine of CPUs, where Linux would kill the job without a word."""

from typing import Any

import psutil

from mtf_lib.cluster import hardware
from mtf_lib.cluster.hardware import format_bytes
from mtf_lib.system.errors import DoesNotFit
from mtf_lib.system.progress import log


def check_fits(what: str, device_bytes: int, devices: int) -> None:
    """Refuses `what` if this machine could not give that many bytes to each of its `devices`."""
    needed = device_bytes * devices
    memory = hardware.machine_memory()
    if needed > memory + psutil.swap_memory().total:
        raise DoesNotFit(
            f"{what} would need {format_bytes(needed)}, and this machine has "
            f"{format_bytes(memory)} of memory.",
            needed=device_bytes,
            limit=memory // devices,
        )


def check_step_fits(name: str, sizes: Any, devices: int) -> None:
    """Refuses a step that cannot fit, and warns of one for which too little is free just now.

    `sizes` are the compiler's figures for one device.
    """
    working = sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    check_fits(f"The {name} step", sizes.argument_size_in_bytes + working, devices)
    free = psutil.virtual_memory().available
    if working * devices > free:
        log.warning(
            "The %s step needs %s beside the weights, and only %s is free. It may be killed.",
            name,
            format_bytes(working * devices),
            format_bytes(free),
        )
