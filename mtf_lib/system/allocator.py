"""Tells glibc and Python when to free memory. Faulting a step's buffers in again is slow."""

import ctypes
import gc
import importlib.util
import os
import platform

import psutil

# The numbers of `mallopt`'s options, from malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_MAX = -4
_ARENA_MAX = -8
# Growth by less than this is not worth the cost of releasing memory.
_LEAST_GROWTH_BYTES = 2**29
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
# A step's scratch space is not watched if it is smaller.
_LEAST_SCRATCH_BYTES = 2**27
# What glibc adds to a request, to be able to align it.
_ALIGNMENT_BYTES = 96
_keeps_memory = False


def _has_glibc() -> bool:
    library, _ = platform.libc_ver()
    return library == "glibc"


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory for reuse, instead of handing it back to the system.

    Call it before TensorFlow is imported: a thread with an arena of its own maps large buffers.
    It does nothing where steps run on an accelerator, which holds their buffers itself.
    """
    global _keeps_memory
    has_accelerator = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    runs_on_cpu = not has_accelerator or os.environ.get("JAX_PLATFORMS") == "cpu"
    if _has_glibc() and runs_on_cpu:
        libc = ctypes.CDLL(None)
        libc.mallopt(_TRIM_THRESHOLD, -1)  # Never shrink the heap.
        libc.mallopt(_MMAP_MAX, 0)  # Take even large buffers from the heap.
        libc.mallopt(_ARENA_MAX, 1)  # Share one heap among all threads.
        _keeps_memory = True


def collect_garbage_seldom() -> None:
    """Has Python look for cycles less often, since imports and graphs make many lasting objects."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def release_freed_memory() -> None:
    """Hands freed memory back to the system.

    glibc seldom reuses a freed buffer for an aligned one, so they would otherwise pile up.
    """
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def release_garbage() -> None:
    """Collects garbage, which alone frees graphs with their cycles, and hands the memory back."""
    gc.collect()
    release_freed_memory()


def _next_addresses(size: int, count: int) -> list[int]:
    """Where glibc would now put `count` blocks of that size. Asking touches none of their pages."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    addresses = [libc.malloc(ctypes.c_size_t(size)) or 0 for _ in range(count)]
    for address in addresses:
        libc.free(ctypes.c_void_p(address))
    return sorted(addresses)


class GrowthWatch:
    """Releases freed memory once the process is a quarter larger than its steps need."""

    def __init__(self) -> None:
        """Starts to watch the process's memory, whose usual size the first steps will show."""
        self._needed_bytes: int | None = None
        self._scratch_addresses: list[int] = []

    def before_steps(self, scratch_bytes: int, devices: int) -> None:
        """Releases the last step's scratch space, if glibc would give the next one another.

        Each of the `devices` needs that many bytes in one piece. The old piece is often a few bytes
        too short, and the process would then hold both.
        """
        if not _keeps_memory or scratch_bytes * devices < _LEAST_SCRATCH_BYTES:
            return
        addresses = _next_addresses(scratch_bytes + _ALIGNMENT_BYTES, devices)
        pairs = zip(addresses, self._scratch_addresses, strict=False)
        if any(abs(new - old) > scratch_bytes // 8 for new, old in pairs):
            release_freed_memory()
        self._scratch_addresses = addresses

    def after_steps(self) -> None:
        """Measures the process, and releases freed memory if it has grown too much."""
        resident = psutil.Process().memory_info().rss
        if self._needed_bytes is None:
            self._needed_bytes = resident
        elif resident > self._needed_bytes + max(self._needed_bytes // 4, _LEAST_GROWTH_BYTES):
            release_freed_memory()
            # The next steps fault in what they use, and so measure it.
            self._needed_bytes = None
