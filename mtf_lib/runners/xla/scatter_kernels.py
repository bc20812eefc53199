"""Adding rows up by index, in an order that is the same on every device."""

import jax
import jax.numpy as jnp
from jax import lax


def _in_sorted_order(rows: jax.Array, index: jax.Array, count: int) -> jax.Array:
    """Sorts [n, width] by `index`, adds each run of equal ones up, and writes each total once."""
    order = jnp.argsort(index, stable=True)
    index = index[order]
    is_last = jnp.append(index[1:] != index[:-1], True)

    def add_within_run(
        earlier: tuple[jax.Array, jax.Array], later: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        is_same_run = earlier[0] == later[0]
        return later[0], later[1] + jnp.where(is_same_run, earlier[1], 0)

    _, totals = lax.associative_scan(
        add_within_run, (index[:, None], rows[order].astype("float32"))
    )
    # Every other row is sent past the end, where it is dropped.
    target = jnp.where(is_last & (index >= 0), index, count + jnp.arange(len(index)))
    zeros = jnp.zeros((count, rows.shape[1]), rows.dtype)
    return zeros.at[target].set(totals.astype(rows.dtype), mode="drop", unique_indices=True)


def rows_added(rows: jax.Array, index: jax.Array, *, count: int, platform: str) -> jax.Array:
    """Adds each of `rows`, [*index.shape, ...], to the one of `count` that `index` names, or none.

    A GPU's own scatter adds in whatever order its threads arrive. Devices that should hold equal
    copies of the result, such as an embedding's gradient, would then drift apart.
    """
    row_shape = rows.shape[index.ndim :]
    matrix = rows.reshape(index.size, -1)
    if platform == "cuda" and jnp.issubdtype(rows.dtype, jnp.floating):
        totals = _in_sorted_order(matrix, index.ravel(), count)
    else:
        totals = jax.ops.segment_sum(matrix, index.ravel(), count)
    return totals.reshape(count, *row_shape)
