"""Tells glibc when to keep freed memory. Faulting a step's buffers in again is slow."""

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


def _has_glibc() -> bool:
    library, _ = platform.libc_ver()
    return library == "glibc"


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory for reuse, instead of handing it back to the system.

    Call it before TensorFlow is imported: a thread with an arena of its own maps large buffers.
    It does nothing where steps run on an accelerator, which holds their buffers itself.
    """
    has_accelerator = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    runs_on_cpu = not has_accelerator or os.environ.get("JAX_PLATFORMS") == "cpu"
    if _has_glibc() and runs_on_cpu:
        libc = ctypes.CDLL(None)
        libc.mallopt(_TRIM_THRESHOLD, -1)  # Never shrink the heap.
        libc.mallopt(_MMAP_MAX, 0)  # Take even large buffers from the heap.
        libc.mallopt(_ARENA_MAX, 1)  # Share one heap among all threads.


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


class GrowthWatch:
    """Releases freed memory once the process is a quarter larger than its steps need."""

    def __init__(self) -> None:
        """Starts to watch the process's memory, whose usual size the first steps will show."""
        self._needed_bytes: int | None = None

    def after_steps(self) -> None:
        """Measures the process, and releases freed memory if it has grown too much."""
        resident = psutil.Process().memory_info().rss
        if self._needed_bytes is None:
            self._needed_bytes = resident
        elif resident > self._needed_bytes + max(self._needed_bytes // 4, _LEAST_GROWTH_BYTES):
            release_freed_memory()
            # The next steps fault in what they use, and so measure it.
            self._needed_bytes = None
