"""Asking what is installed: which devices are at hand, and what a compiler makes of a step."""

from typing import TYPE_CHECKING

from mtf_lib.cluster.hardware import Hardware
from mtf_lib.compat.tensorflow import tf
from mtf_lib.core.layout import DeviceMesh
from mtf_lib.core.step import Step
from mtf_lib.runners.choice import check_installed, default_runner
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

if TYPE_CHECKING:
    from mtf_lib.runners.xla.inspection import CompilerReport


def prepare(mesh: DeviceMesh | None, runner: str | None) -> None:
    """Starts JAX's devices as a run would, with a CPU divided into as many as `mesh` needs.

    Call it before asking about devices or compiling. Only the 'xla' `runner` needs it.
    """
    if (runner or default_runner()) == "xla":
        check_installed("xla")
        from mtf_lib.runners.xla import devices

        devices.start(mesh)


def local_hardware(count: int | None, runner: str | None = None, on_tpu: bool = False) -> Hardware:
    """Describes `count` devices of this machine's kind, or as many as it has.

    The description is for estimating costs. `runner` is the backend to ask, 'xla' or 'estimator'.
    With `on_tpu`, the job is for a Cloud TPU, which is taken to be a v3.
    """
    if on_tpu:  # Its kind is not asked for. This is the middle one of those that it may be.
        return Hardware.of_kind("v3", count or 8)
    if (runner or default_runner()) == "estimator":
        gpus = tf.config.get_visible_devices("GPU")
        kind = tf.config.experimental.get_device_details(gpus[0])["device_name"] if gpus else "cpu"
        return Hardware.of_kind(kind, count or len(gpus) or 1)
    from mtf_lib.runners.xla import devices

    kind, device_count, memory = devices.at_hand()
    return Hardware.of_kind(kind, count or device_count, memory)


def missing_compiler(hardware: Hardware) -> str | None:
    """Why a topology cannot be compiled for, if it cannot."""
    platform = hardware.chip.platform
    if hardware.slices > 1:
        return "only one slice can be compiled for"
    if not hardware.chip.compiler_name:
        return f"there is no compiler for {hardware.chip.name} that works without the device"
    if default_runner() != "xla":
        return "compiling needs the xla runner"
    from mtf_lib.runners.xla.offline import has_compiler

    return None if has_compiler(platform) else f"compiling for it needs the extra [{platform}]"


def compiled(step: Step, hardware: Hardware, here: bool) -> "CompilerReport":
    """Compiles a step and reports on it: for this machine if `here`, or else for `hardware`."""
    check_installed("xla")
    from mtf_lib.runners.xla import inspection, lowering, offline

    cause = None if here else missing_compiler(hardware)
    if cause:
        raise UserError(f"Cannot compile for {hardware.name}: {cause}.")
    log.info("Compiling for %s", hardware.name)
    program = lowering.lower(step)
    by_traffic = step.graph.placement.axes_by_traffic
    if here:
        return inspection.inspect(program, by_traffic)
    chip = hardware.chip
    return offline.inspect(program, by_traffic, chip.platform, chip.compiler_name, hardware.grid)
