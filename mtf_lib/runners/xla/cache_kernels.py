"""Changing a decoding cache in place.

The compiler for CPUs repeats a slice's update for each reader, and so copies the whole cache. It
does not do that to a scatter, or to an update that is kept from being fused.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from mtf_lib.runners.xla.unfused import unfused

_SLOTS_AT_ONCE = 4


def _set_rows(matrix: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
    """Scatters `rows` into a matrix. `indices` may have any shape, with one entry for each row."""
    return matrix.at[indices.ravel()].set(rows.reshape(indices.size, -1), mode="promise_in_bounds")


def overwritten(
    buffer: jax.Array, new: jax.Array, at: jax.Array, axis: int, platform: str
) -> jax.Array:
    """`buffer` with its entry `at` along `axis` replaced by `new`, which has size 1 there.

    Decoding uses it to write one position into its cache.
    """
    update = functools.partial(lax.dynamic_update_slice_in_dim, axis=axis)
    return unfused(update, buffer, new, at) if platform == "cpu" else update(buffer, new, at)


def inherited(
    cache: jax.Array, parent: jax.Array, last: jax.Array, first: int, platform: str
) -> jax.Array:
    """Gives each beam of a beam search the cache of the beam that it continues.

    `cache` is [rows, beams, ..., slots, width], with a slot for each position. `parent` is
    [rows, beams], and has the number of the beam that each continues. A row's beams differ only in
    the slots from `first` to `last`, so a CPU copies no others.
    """
    rows = jnp.arange(len(cache))[:, None]
    if platform != "cpu":
        return cache[rows, parent]
    slot_count, width = cache.shape[-2:]
    # With the cache as a matrix of `width` columns: where each beam's and head's slots begin.
    starts = jnp.arange(0, cache.size // width, slot_count).reshape(*parent.shape, -1, 1)
    parent_starts = starts[rows, parent]

    def copy_slots(iteration: jax.Array, matrix: jax.Array) -> jax.Array:
        """Copies the next few positions of each beam's cache from its parent beam."""
        slots = jnp.minimum(first + iteration * _SLOTS_AT_ONCE + jnp.arange(_SLOTS_AT_ONCE), last)
        targets = starts + slots
        copied = matrix.at[parent_starts + slots].get(mode="promise_in_bounds")
        return _set_rows(matrix, targets, copied)

    iterations = (last - first) // _SLOTS_AT_ONCE + 1
    return lax.fori_loop(0, iterations, copy_slots, cache.reshape(-1, width)).reshape(cache.shape)
