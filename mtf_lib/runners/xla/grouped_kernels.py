"""Grouped matrix products: XLA's ragged product on a TPU, Pallas on a GPU, tiles on a CPU.

The rows of `x` come in consecutive groups, such as the tokens of each expert. `sizes` is [groups],
and holds their numbers of rows. Off a TPU, the ragged product would multiply every row by every
group's matrix.
"""

import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mtf_lib.runners.xla.fallbacks import is_ampere_or_later, report_fallback

_SHORTEST_TILE = 8
_TALLEST_TILE = 128


def _tile_height(x: jax.Array, sizes: jax.Array) -> int:
    """How many rows to multiply at once: those of an average group, within limits.

    The rows of `x` come in consecutive groups of these `sizes`, such as each expert's tokens.
    """
    return min(max(len(x) // len(sizes), _SHORTEST_TILE), _TALLEST_TILE)


def _fold_tiles(
    update: Callable[..., jax.Array], initial: jax.Array, sizes: jax.Array, *operands: jax.Array
) -> jax.Array:
    """Cuts each group's rows into tiles of one height, and builds a result from them in order.

    `update(result, group, first_row, *tiles)` returns the next result. It gets a tile of each
    operand, in which the rows past the group's end are zeros. The operands' rows come in
    consecutive groups of these `sizes`, and the result starts as `initial`.
    """
    height = _tile_height(operands[0], sizes)
    padded = [jnp.pad(x, [(0, height), (0, 0)]) for x in operands]
    tile_counts = (sizes + height - 1) // height
    tile_ends = jnp.cumsum(tile_counts)
    row_ends = jnp.cumsum(sizes)

    def body(tile: jax.Array, result: jax.Array) -> jax.Array:
        """Finds a tile's group and rows, zeroes those past the group's end, and calls `update`."""
        group = jnp.sum(tile >= tile_ends)
        group_start = row_ends[group] - sizes[group]
        tile_in_group = tile - tile_ends[group] + tile_counts[group]
        first_row = group_start + tile_in_group * height
        is_in_group = (first_row + jnp.arange(height) < row_ends[group])[:, None]
        tiles = [
            jnp.where(is_in_group, lax.dynamic_slice_in_dim(x, first_row, height), 0)
            for x in padded
        ]
        return update(result, group, first_row, *tiles)

    return lax.fori_loop(0, tile_ends[-1], body, initial)


def tiled_product(
    x: jax.Array, matrices: jax.Array, sizes: jax.Array, transposed: bool, dtype: str | None = None
) -> jax.Array:
    """Multiplies each group of rows by its own matrix, in a loop over tiles of a few rows.

    The rows of `x` come in consecutive groups of these `sizes`, such as each expert's tokens.
    `matrices` is [groups, inputs, outputs], or if `transposed` [groups, outputs, inputs].
    """
    equation = "ri,oi->ro" if transposed else "ri,io->ro"
    outputs = matrices.shape[1] if transposed else matrices.shape[2]

    def write_tile(
        y: jax.Array, group: jax.Array, first_row: jax.Array, tile: jax.Array
    ) -> jax.Array:
        """Multiplies a tile of rows by its group's matrix, and writes that into `y`."""
        # The next group's tiles overwrite whatever this one writes past its end.
        product = jnp.einsum(equation, tile, matrices[group], preferred_element_type=y.dtype)
        return lax.dynamic_update_slice_in_dim(y, product, first_row, axis=0)

    padded_rows = len(x) + _tile_height(x, sizes)
    y = _fold_tiles(write_tile, jnp.zeros((padded_rows, outputs), dtype or x.dtype), sizes, x)
    return y[: len(x)]


def tiled_outer_product(x: jax.Array, y: jax.Array, sizes: jax.Array) -> jax.Array:
    """`x.T @ y` for each group of rows, in a loop over tiles that are added up in float32.

    The rows of both come in consecutive groups of these `sizes`, such as each expert's tokens. The
    result is [groups, columns of x, columns of y].
    """

    def add_tile(
        sums: jax.Array, group: jax.Array, _: jax.Array, x_tile: jax.Array, y_tile: jax.Array
    ) -> jax.Array:
        """Adds `x_tile.T @ y_tile`, for a few rows of one group, to that group's sum."""
        group_sum = sums[group] + jnp.matmul(x_tile.T, y_tile, preferred_element_type=jnp.float32)
        return lax.dynamic_update_index_in_dim(sums, group_sum, group, axis=0)

    zeros = jnp.zeros((len(sizes), x.shape[1], y.shape[1]), jnp.float32)
    return _fold_tiles(add_tile, zeros, sizes, x, y).astype(x.dtype)


def ragged_product(
    x: jax.Array, matrices: jax.Array, sizes: jax.Array, transposed: bool, dtype: str | None = None
) -> jax.Array:
    """Multiplies each group of rows by its own matrix, with XLA's ragged product.

    The rows of `x` come in consecutive groups of these `sizes`, such as each expert's tokens.
    `matrices` is [groups, inputs, outputs], or if `transposed` [groups, outputs, inputs].
    """
    matrices = matrices.mT if transposed else matrices
    y = lax.ragged_dot(x, matrices, sizes, preferred_element_type=jnp.dtype(dtype or x.dtype))
    is_in_a_group = jnp.arange(len(x)) < sizes.sum()
    return jnp.where(is_in_a_group[:, None], y, 0)


def ragged_outer_product(x: jax.Array, y: jax.Array, sizes: jax.Array) -> jax.Array:
    """`x.T @ y` for each group of rows, with XLA's ragged product.

    The rows of both come in consecutive groups of these `sizes`, such as each expert's tokens. The
    result is [groups, columns of x, columns of y].
    """
    sum_over_rows = ([0], [0])
    no_batch: tuple[list[int], list[int]] = ([], [])
    dimension_numbers = lax.RaggedDotDimensionNumbers(
        (sum_over_rows, no_batch), lhs_ragged_dimensions=[0], rhs_group_dimensions=[]
    )
    return lax.ragged_dot_general(x, y, sizes, dimension_numbers)


def gpu_kernels() -> Any:
    """Imports `grouped_triton`, the GPU kernels for grouped matrix products, which is slow.

    None on an old GPU, or if this JAX's Pallas lacks Triton.
    """
    try:
        kernels = importlib.import_module("mtf_lib.runners.xla.grouped_triton")
    except ImportError:
        kernels = None
    has_triton = kernels is not None and hasattr(kernels.triton, "load")
    if has_triton and is_ampere_or_later():
        return kernels
    cause = "this GPU is older than an A100" if has_triton else "this JAX has no Triton backend"
    report_fallback("The kernel for dropless experts", cause, "They run in a slower loop")
    return None


def grouped_product(
    x: jax.Array,
    matrices: jax.Array,
    sizes: jax.Array,
    transposed: bool,
    platform: str,
    dtype: str | None = None,
) -> jax.Array:
    """Multiplies each group of rows by its own matrix. Rows after the last group give zeros.

    `x` is [rows, inputs], and the result is [rows, outputs]. `matrices` is
    [groups, inputs, outputs], or if `transposed` [groups, outputs, inputs]. The rows of `x` come in
    consecutive groups of these `sizes`, such as each expert's tokens. `dtype` is the result's.
    """
    if platform == "cuda" and gpu_kernels():
        return gpu_kernels().product(x, matrices, sizes, transposed, dtype)
    if platform == "tpu":
        return ragged_product(x, matrices, sizes, transposed, dtype)
    return tiled_product(x, matrices, sizes, transposed, dtype)


def grouped_outer_product(x: jax.Array, y: jax.Array, sizes: jax.Array, platform: str) -> jax.Array:
    """`x.T @ y` over each group's rows, as the gradient of `grouped_product`'s matrices needs.

    `x` is [rows, inputs], `y` is [rows, outputs], and the result is [groups, inputs, outputs]. The
    rows of `x` come in consecutive groups of these `sizes`, such as each expert's tokens.
    """
    if platform == "cuda" and gpu_kernels():
        return gpu_kernels().outer_product(x, y, sizes)
    if platform == "tpu":
        return ragged_outer_product(x, y, sizes)
    return tiled_outer_product(x, y, sizes)
