"""Starts PJRT and arranges its devices as a mesh."""

import ctypes
import platform
from contextlib import suppress

import jax
import numpy as np
from jax.sharding import Mesh

from mtf_lib.core.cache import cache_folder
from mtf_lib.core.errors import UserError
from mtf_lib.core.layout import DeviceMesh

# Each virtual device takes threads of its own.
MAX_VIRTUAL_DEVICES = 256
_CACHE_BYTES = 4 * 2**30


def _keep_freed_memory() -> None:
    """Stops glibc from returning a step's buffers to the kernel, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in (trim_threshold, -1), (mmap_max, 0), (arena_max, 1):
            ctypes.CDLL(None).mallopt(option, value)


def _cache_compilations() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def start(mesh: DeviceMesh | None) -> int:
    """Returns the number of devices. A CPU is divided into as many as `mesh` has."""
    _cache_compilations()
    if (
        mesh is not None
        and jax.config.values["jax_num_cpu_devices"] < mesh.size <= MAX_VIRTUAL_DEVICES
    ):
        with suppress(RuntimeError):  # PJRT is already running, with the devices that it has.
            jax.config.update("jax_num_cpu_devices", mesh.size)
    if jax.default_backend() == "cpu":
        _keep_freed_memory()
    return jax.device_count()


def arrange(mesh: DeviceMesh) -> Mesh:
    devices = jax.devices()
    if mesh.size > len(devices):
        if devices[0].platform != "cpu":
            cause = f"this job has {len(devices)} ({devices[0].device_kind})"
        elif mesh.size > MAX_VIRTUAL_DEVICES:
            cause = (
                f"there is no accelerator, and a CPU stands in for at most {MAX_VIRTUAL_DEVICES}"
            )
        else:
            cause = (
                f"this process has already started with {len(devices)}. "
                f"Set JAX_NUM_CPU_DEVICES={mesh.size}, or use the largest mesh first"
            )
        raise UserError(f"Mesh '{mesh}' needs {mesh.size} devices, but {cause}.")
    return Mesh(np.array(devices[: mesh.size]).reshape(mesh.sizes), mesh.names)
