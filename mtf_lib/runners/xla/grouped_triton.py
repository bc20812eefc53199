"""Grouped matrix products for NVIDIA GPUs, in Pallas. Each program computes one block."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

_BLOCK = 64


def _mask(row: Any, rows_end: Any, column: Any, columns_end: int) -> jax.Array:
    steps = jnp.arange(_BLOCK)
    return (row + steps < rows_end)[:, None] & (column + steps < columns_end)[None, :]


def _load(ref: Any, row: Any, rows_end: Any, column: Any, *leading: Any) -> jax.Array:
    block = ref.at[(*leading, pl.ds(row, _BLOCK), pl.ds(column, _BLOCK))]
    return triton.load(block, mask=_mask(row, rows_end, column, ref.shape[-1]), other=0)


def _store(ref: Any, value: jax.Array, row: Any, rows_end: Any, column: Any, *leading: Any) -> None:
    block = ref.at[(*leading, pl.ds(row, _BLOCK), pl.ds(column, _BLOCK))]
    triton.store(block, value.astype(ref.dtype), mask=_mask(row, rows_end, column, ref.shape[-1]))


def _sum_of_products(count: Any, factors: Any) -> jax.Array:
    def add(number: jax.Array, total: jax.Array) -> jax.Array:
        return total + jnp.dot(*factors(number * _BLOCK), preferred_element_type=jnp.float32)

    return lax.fori_loop(0, count, add, jnp.zeros((_BLOCK, _BLOCK), jnp.float32))


def _product_block(
    runs: Any, firsts: Any, ends: Any, x: Any, matrices: Any, y: Any, *, transposed: bool
) -> None:
    tile, column = pl.program_id(0), pl.program_id(1) * _BLOCK
    run, first, end = runs[tile], firsts[tile], ends[tile]

    def factors(inner: jax.Array) -> tuple[jax.Array, jax.Array]:
        row, across = (column, inner) if transposed else (inner, column)
        weights = _load(matrices, row, matrices.shape[1], across, run)
        return _load(x, first, end, inner), weights.T if transposed else weights

    @pl.when(first < end)
    def _() -> None:
        _store(y, _sum_of_products(pl.cdiv(x.shape[1], _BLOCK), factors), first, end, column)


def _outer_block(firsts: Any, ends: Any, x: Any, y: Any, result: Any) -> None:
    run, row, column = pl.program_id(0), pl.program_id(1) * _BLOCK, pl.program_id(2) * _BLOCK
    first, end = firsts[run], ends[run]

    def factors(passed: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _load(x, first + passed, end, row).T, _load(y, first + passed, end, column)

    total = _sum_of_products(lax.div(end - first + (_BLOCK - 1), _BLOCK), factors)
    _store(result, total, row, result.shape[1], column, run)


def _call(
    kernel: Any,
    shape: tuple[int, ...],
    grid: tuple[int, ...],
    interpret: bool,
    *arguments: jax.Array,
) -> jax.Array:
    result = jax.ShapeDtypeStruct(shape, arguments[-1].dtype)
    options = {"grid": grid, "interpret": interpret, "compiler_params": triton.CompilerParams()}
    return pl.pallas_call(kernel, result, **options)(*arguments)


def _padded(x: jax.Array, spare_rows: int = 0) -> jax.Array:
    """Whole blocks. A tile begins at any row, so the last may need spare ones."""
    return jnp.pad(
        x,
        [
            *[(0, 0)] * (x.ndim - 2),
            (0, spare_rows or -x.shape[-2] % _BLOCK),
            (0, -x.shape[-1] % _BLOCK),
        ],
    )


def product(
    x: jax.Array, matrices: jax.Array, sizes: jax.Array, transposed: bool, interpret: bool = False
) -> jax.Array:
    tiles, row_ends = (sizes + (_BLOCK - 1)) // _BLOCK, jnp.cumsum(sizes)
    tile_ends, numbers = jnp.cumsum(tiles), jnp.arange(len(x) // _BLOCK + len(sizes))
    runs = jnp.minimum(jnp.sum(numbers[:, None] >= tile_ends, 1), len(sizes) - 1)
    firsts = (row_ends - sizes)[runs] + (numbers - (tile_ends - tiles)[runs]) * _BLOCK

    width = matrices.shape[1 if transposed else 2]
    blocks = pl.cdiv(width, _BLOCK)
    kernel = functools.partial(_product_block, transposed=transposed)
    arguments = runs, firsts, row_ends[runs], _padded(x, _BLOCK), _padded(matrices)
    y = _call(
        kernel, (len(x) + _BLOCK, blocks * _BLOCK), (len(numbers), blocks), interpret, *arguments
    )
    # No program writes the rows after the last run.
    return jnp.where((jnp.arange(len(x)) < row_ends[-1])[:, None], y[: len(x), :width], 0)


def outer_product(
    x: jax.Array, y: jax.Array, sizes: jax.Array, interpret: bool = False
) -> jax.Array:
    ends, blocks = jnp.cumsum(sizes), [pl.cdiv(z.shape[1], _BLOCK) for z in (x, y)]
    shape = (len(sizes), *(count * _BLOCK for count in blocks))
    arguments = ends - sizes, ends, _padded(x, _BLOCK), _padded(y, _BLOCK)
    found = _call(_outer_block, shape, (len(sizes), *blocks), interpret, *arguments)
    return found[:, : x.shape[1], : y.shape[1]]
