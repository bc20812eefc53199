"""Starts PJRT and arranges its devices as a mesh."""

import math
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from mtf_lib.core.layout import Axes, DeviceMesh
from mtf_lib.system.cache import cache_folder
from mtf_lib.system.errors import UserError

# Each virtual device takes threads of its own.
MAX_VIRTUAL_DEVICES = 256
_CACHE_BYTES = 4 * 2**30
_SPARE_DEVICES = 8
_has_spare_devices = False


def _silence_gloo() -> None:
    """Keeps Gloo, which joins hosts of CPUs, from announcing connections on standard output.

    Python's `sys.stdout` moves to a copy of descriptor 1, and that descriptor goes to /dev/null.
    """
    original = sys.__stdout__
    if original and sys.stdout is original:
        original.flush()
        sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding=original.encoding)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _cache_compilations() -> None:
    """Has JAX keep compiled programs in our cache, unless the user has set a folder for them."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def reserve() -> None:
    """Asks JAX for several virtual CPU devices, so that a later, larger mesh can be filled.

    JAX cannot add any once it has started. A count that the user has set is left alone, and a job
    that names no mesh still uses only one.
    """
    global _has_spare_devices
    is_set_by_flag = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and not is_set_by_flag:
        with suppress(RuntimeError):  # PJRT is already running.
            jax.config.update("jax_num_cpu_devices", _SPARE_DEVICES)
            _has_spare_devices = True


def start(mesh: DeviceMesh | None, hosts: int = 1) -> int:
    """Starts JAX, and returns the job's number of devices. CPUs are divided to fill `mesh`.

    `hosts` is the number of the job's processes.
    """
    if mesh is not None and mesh.size % hosts:
        raise UserError(f"Mesh '{mesh}' has {mesh.size} devices, which {hosts} hosts cannot share.")
    devices_per_host = mesh.size // hosts if mesh else 0
    # A lone host may have more CPU devices than the mesh needs. Several must match it exactly.
    configured = jax.config.values["jax_num_cpu_devices"] if hosts == 1 else 0
    if max(configured, 0) < devices_per_host <= MAX_VIRTUAL_DEVICES:
        with suppress(RuntimeError):  # PJRT is already running, with the devices that it has.
            jax.config.update("jax_num_cpu_devices", devices_per_host)
    # Only host 0 fills the cache, and hosts of GPUs that miss it wait for all to tune kernels.
    if hosts == 1 or jax.default_backend() != "gpu":
        _cache_compilations()
    if hosts > 1 and jax.default_backend() == "cpu":
        _silence_gloo()
    if jax.process_count() != hosts:
        raise UserError(
            f"These devices belong to {jax.process_count()} hosts. Add --coordinator auto."
        )
    return 1 if _has_spare_devices and jax.default_backend() == "cpu" else jax.device_count()


def at_hand() -> tuple[str, int, int | None]:
    """The kind of JAX's devices, their number, and the bytes of memory that each has.

    The last is None for devices with no memory of their own, such as CPUs.
    """
    device = jax.local_devices()[0]
    memory_stats = device.memory_stats() or {}
    return device.device_kind, jax.device_count(), memory_stats.get("bytes_limit")


def _check_count(mesh: DeviceMesh, devices: Sequence[Any]) -> None:
    """Refuses a mesh that the devices cannot fill. Only a lone host may leave some unused."""
    spans_hosts = len({device.process_index for device in devices}) > 1
    if mesh.size == len(devices) or (mesh.size < len(devices) and not spans_hosts):
        return
    if devices[0].platform != "cpu" or spans_hosts:
        cause = f"this job has {len(devices)} ({devices[0].device_kind})"
    elif mesh.size > MAX_VIRTUAL_DEVICES:
        cause = f"there is no accelerator, and a CPU stands in for at most {MAX_VIRTUAL_DEVICES}"
    else:
        cause = (
            f"this process has already started with {len(devices)}. "
            f"Set JAX_NUM_CPU_DEVICES={mesh.size}, or use the largest mesh first"
        )
    raise UserError(f"Mesh '{mesh}' needs {mesh.size} devices, but {cause}.")


def _physical_grid(sizes: Sequence[int], devices: Sequence[Any]) -> np.ndarray:
    """Arranges devices as an array of shape `sizes`, with the fastest links along its last axis.

    If they are several TPU slices, the first axes span the slow network between those.
    """
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    within_slice = []
    across_slices = []
    for size in sizes:
        slices_on_axis = math.gcd(size, slices)
        within_slice.append(size // slices_on_axis)
        across_slices.append(slices_on_axis)
        slices //= slices_on_axis
    return mesh_utils.create_hybrid_device_mesh(
        within_slice, across_slices, devices, allow_split_physical_axes=True
    )


def arrange(
    mesh: DeviceMesh, by_traffic: Axes | None = None, devices: Sequence[Any] | None = None
) -> Mesh:
    """Lays our logical `mesh` over the physical `devices`, by default all, and returns JAX's mesh.

    `by_traffic` lists the mesh's axes by how much they communicate. The last gets the fastest
    links.
    """
    devices = devices or jax.devices()
    _check_count(mesh, devices)
    if not mesh.axes:  # From 0.12.2, JAX maps nothing over a mesh without axes.
        return Mesh(devices[:1], ["alone"])
    order = by_traffic or mesh.names
    sizes = [mesh.ways([axis]) for axis in order]
    if mesh.size < len(devices) or mesh.size == 1:  # A part of one host.
        grid = np.array(devices[: mesh.size]).reshape(sizes)
    else:
        grid = _physical_grid(sizes, devices)
    return Mesh(grid.transpose([order.index(axis) for axis in mesh.names]), mesh.names)
