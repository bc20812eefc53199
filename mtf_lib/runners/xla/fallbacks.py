"""Finding out, and saying, that a fast kernel cannot be used."""

import functools

import jax

from mtf_lib.system.progress import log


def compute_capability() -> float:
    """NVIDIA's version of the GPU, such as 8 for an A100. One that is only compiled for has 9."""
    return float(getattr(jax.local_devices()[0], "compute_capability", 9))


def is_ampere_or_later() -> bool:
    """Whether the GPU is new enough for fused kernels."""
    return compute_capability() >= 8


@functools.cache
def report_fallback(kernel: str, cause: str, consequence: str) -> None:
    """Warns that a slower form takes a kernel's place, once however many layers it concerns."""
    log.warning("%s is not used: %s. %s.", kernel, cause, consequence)
