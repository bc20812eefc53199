"""The products of `grouped_kernels` for NVIDIA GPUs, in Pallas.

A kernel is run once for each point of a grid, and computes one square block of the result. Its
arguments are references to arrays in the GPU's memory.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

_BLOCK = 64


def _block_mask(row: Any, rows_end: Any, column: Any, columns_end: int) -> jax.Array:
    """Which elements of the block that begins at (row, column) lie before both ends."""
    offsets = jnp.arange(_BLOCK)
    return (row + offsets < rows_end)[:, None] & (column + offsets < columns_end)[None, :]


def _load(ref: Any, row: Any, rows_end: Any, column: Any, *leading: Any) -> jax.Array:
    """Reads the block at (row, column) of the matrix `ref[leading]`. Rows from `rows_end` are 0."""
    block = ref.at[(*leading, pl.ds(row, _BLOCK), pl.ds(column, _BLOCK))]
    return triton.load(block, mask=_block_mask(row, rows_end, column, ref.shape[-1]), other=0)


def _store(ref: Any, value: jax.Array, row: Any, rows_end: Any, column: Any, *leading: Any) -> None:
    """Writes the block at (row, column) of the matrix `ref[leading]`, up to `rows_end`."""
    block = ref.at[(*leading, pl.ds(row, _BLOCK), pl.ds(column, _BLOCK))]
    value = value.astype(ref.dtype)
    triton.store(block, value, mask=_block_mask(row, rows_end, column, ref.shape[-1]))


def _sum_of_products(
    count: Any, load_pair: Callable[[jax.Array], tuple[jax.Array, jax.Array]]
) -> jax.Array:
    """Adds up `count` products of two blocks, in float32.

    `load_pair` gives the two blocks that begin at an offset along the dimension being summed.
    """

    def add_product(number: jax.Array, total: jax.Array) -> jax.Array:
        left, right = load_pair(number * _BLOCK)
        return total + jnp.dot(left, right, preferred_element_type=jnp.float32)

    return lax.fori_loop(0, count, add_product, jnp.zeros((_BLOCK, _BLOCK), jnp.float32))


def _product_kernel(
    groups: Any, first_rows: Any, row_ends: Any, x: Any, matrices: Any, y: Any, *, transposed: bool
) -> None:
    """Writes one block of `y`: a tile of one group's rows, times some columns of its matrix.

    The grid is [tiles, blocks of columns]. For each tile, the first three arguments hold its
    group, its first row, and the end of its group's rows.
    """
    tile = pl.program_id(0)
    column = pl.program_id(1) * _BLOCK
    group = groups[tile]
    first_row = first_rows[tile]
    rows_end = row_ends[tile]

    def load_pair(offset: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The blocks of `x` and of the group's matrix at `offset` along the summed dimension."""
        if transposed:
            weights = _load(matrices, column, matrices.shape[1], offset, group)
            return _load(x, first_row, rows_end, offset), weights.T
        weights = _load(matrices, offset, matrices.shape[1], column, group)
        return _load(x, first_row, rows_end, offset), weights

    @pl.when(first_row < rows_end)
    def _() -> None:
        """Computes and stores the block of `y`. A spare tile, which has no rows, skips this."""
        block = _sum_of_products(pl.cdiv(x.shape[1], _BLOCK), load_pair)
        _store(y, block, first_row, rows_end, column)


def _outer_product_kernel(first_rows: Any, row_ends: Any, x: Any, y: Any, result: Any) -> None:
    """Writes one block of one group's `x.T @ y`.

    The grid is [groups, blocks of x's columns, blocks of y's columns]. The first two arguments
    hold where each group's rows begin and end.
    """
    group = pl.program_id(0)
    x_column = pl.program_id(1) * _BLOCK
    y_column = pl.program_id(2) * _BLOCK
    first_row = first_rows[group]
    rows_end = row_ends[group]

    def load_pair(offset: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The blocks of `x.T` and of `y` that begin `offset` rows into the group."""
        left = _load(x, first_row + offset, rows_end, x_column).T
        right = _load(y, first_row + offset, rows_end, y_column)
        return left, right

    tile_count = lax.div(rows_end - first_row + (_BLOCK - 1), _BLOCK)
    block = _sum_of_products(tile_count, load_pair)
    _store(result, block, x_column, result.shape[1], y_column, group)


def _run_kernel(
    kernel: Any,
    arguments: list[jax.Array],
    result_shape: tuple[int, ...],
    grid: tuple[int, ...],
    interpret: bool,
    dtype: str | None = None,
) -> jax.Array:
    """Runs a kernel over a grid. By default the result has the type of the last argument."""
    result = jax.ShapeDtypeStruct(result_shape, jnp.dtype(dtype or arguments[-1].dtype))
    call = pl.pallas_call(
        kernel, result, grid=grid, interpret=interpret, compiler_params=triton.CompilerParams()
    )
    return call(*arguments)


def _pad_rows(x: jax.Array) -> jax.Array:
    """Pads a matrix to whole blocks of columns, and with one more block of rows.

    A tile may begin at any row, so the last one can reach that far.
    """
    _, columns = x.shape
    return jnp.pad(x, [(0, _BLOCK), (0, -columns % _BLOCK)])


def _pad_matrices(matrices: jax.Array) -> jax.Array:
    """Pads each matrix of [groups, rows, columns] to whole blocks."""
    _, rows, columns = matrices.shape
    return jnp.pad(matrices, [(0, 0), (0, -rows % _BLOCK), (0, -columns % _BLOCK)])


def product(
    x: jax.Array,
    matrices: jax.Array,
    sizes: jax.Array,
    transposed: bool,
    dtype: str | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Multiplies each group of rows by its own matrix on a GPU, or with `interpret` on a CPU.

    The rows of `x` come in consecutive groups of these `sizes`, such as each expert's tokens.
    `matrices` is [groups, inputs, outputs], or if `transposed` [groups, outputs, inputs].
    """
    tile_counts = (sizes + (_BLOCK - 1)) // _BLOCK
    row_ends = jnp.cumsum(sizes)
    tile_ends = jnp.cumsum(tile_counts)
    # The grid's size is fixed, so it has room for the most tiles that any `sizes` can need.
    tiles = jnp.arange(len(x) // _BLOCK + len(sizes))
    groups = jnp.minimum(jnp.sum(tiles[:, None] >= tile_ends, axis=1), len(sizes) - 1)
    group_starts = (row_ends - sizes)[groups]
    tile_in_group = tiles - (tile_ends - tile_counts)[groups]
    first_rows = group_starts + tile_in_group * _BLOCK

    outputs = matrices.shape[1] if transposed else matrices.shape[2]
    column_blocks = pl.cdiv(outputs, _BLOCK)
    y = _run_kernel(
        functools.partial(_product_kernel, transposed=transposed),
        [groups, first_rows, row_ends[groups], _pad_rows(x), _pad_matrices(matrices)],
        result_shape=(len(x) + _BLOCK, column_blocks * _BLOCK),
        grid=(len(tiles), column_blocks),
        interpret=interpret,
        dtype=dtype,
    )
    # The kernel never writes the rows after the last group.
    is_in_a_group = jnp.arange(len(x)) < row_ends[-1]
    return jnp.where(is_in_a_group[:, None], y[: len(x), :outputs], 0)


def outer_product(
    x: jax.Array, y: jax.Array, sizes: jax.Array, interpret: bool = False
) -> jax.Array:
    """`x.T @ y` for each group of rows, on a GPU, or with `interpret` on a CPU.

    The rows of both come in consecutive groups of these `sizes`, such as each expert's tokens. The
    result is [groups, columns of x, columns of y].
    """
    _, inputs = x.shape
    _, outputs = y.shape
    input_blocks = pl.cdiv(inputs, _BLOCK)
    output_blocks = pl.cdiv(outputs, _BLOCK)
    row_ends = jnp.cumsum(sizes)
    padded = _run_kernel(
        _outer_product_kernel,
        [row_ends - sizes, row_ends, _pad_rows(x), _pad_rows(y)],
        result_shape=(len(sizes), input_blocks * _BLOCK, output_blocks * _BLOCK),
        grid=(len(sizes), input_blocks, output_blocks),
        interpret=interpret,
    )
    return padded[:, :inputs, :outputs]
