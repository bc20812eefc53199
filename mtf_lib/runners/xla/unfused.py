"""Keeps the compiler for CPUs from fusing an operation with its neighbours.

It drops barriers before it fuses. It does respect a call that may not be inlined.
"""

from collections.abc import Callable

import jax
from jax.experimental.xla_metadata import set_xla_metadata


def unfused(fn: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """`fn(*arrays)`, computed by itself from arrays that are stored."""
    with set_xla_metadata(inlineable="false"):
        return jax.jit(fn)(*arrays)


def kept_apart(x: jax.Array, platform: str) -> jax.Array:
    """Returns `x`. On a CPU it passes through a call, which an identity would not survive."""
    return unfused(jax.lax.neg, -x) if platform == "cpu" else x
