"""Tells glibc when to keep freed memory. Faulting a step's buffers in again is slow."""

import ctypes
import importlib.util
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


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
