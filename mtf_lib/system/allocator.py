"""Tells glibc when to keep freed memory. Faulting a step's buffers in again is slow."""

import ctypes
import gc
import importlib.util
import os
import platform

import psutil

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_LEAST_SLACK = 2**29


def keep_freed_memory() -> None:
    """Call before TensorFlow is imported: a thread with an arena of its own maps large buffers.

    With an accelerator's runtime installed, the steps' buffers are not here, and it does nothing.
    """
    accelerated = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    if platform.libc_ver()[0] == "glibc" and (
        not accelerated or os.environ.get("JAX_PLATFORMS") == "cpu"
    ):
        for option, value in (_TRIM_THRESHOLD, -1), (_MMAP_MAX, 0), (_ARENA_MAX, 1):
            ctypes.CDLL(None).mallopt(option, value)


def release_freed_memory() -> None:
    """glibc seldom reuses a freed buffer for an aligned one, so a run of them piles up."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def release_garbage() -> None:
    """Collects garbage first. Graphs are full of cycles, so nothing else frees them."""
    gc.collect()
    release_freed_memory()


class GrowthWatch:
    """Releases freed memory once the process is a quarter larger than its steps need."""

    def __init__(self) -> None:
        self._needed: int | None = None

    def after_steps(self) -> None:
        resident = psutil.Process().memory_info().rss
        if self._needed is None:
            self._needed = resident
        elif resident > self._needed + max(self._needed // 4, _LEAST_SLACK):
            release_freed_memory()
            self._needed = None  # The next steps fault in what they use, and so measure it.
