"""Saying that a fast kernel cannot be used."""

import functools

from mtf_lib.system.progress import log


@functools.cache
def report_fallback(kernel: str, cause: str, consequence: str) -> None:
    """Warns that a slower form takes a kernel's place, once however many layers it concerns."""
    log.warning("%s is not used: %s. %s.", kernel, cause, consequence)
