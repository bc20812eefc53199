"""Kernels for narrow weights. A CPU has no fast product for a weight that is cast on the way in."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mtf_lib.runners.xla import cpu_products

# Four digits of 7 bits hold more than float32's 24.
_DIGITS = 4
_DIGIT_BITS = 7
_DIGIT_BASE = 2**_DIGIT_BITS
_LARGEST_DIGIT = 127
# Longer sums of products of digits could overflow int32.
_MOST_INPUTS = 2**17
# The digits of more rows take longer than widening the weight does.
_MOST_ROWS_IN_DIGITS = 4


def materialized(x: jax.Array, platform: str) -> jax.Array:
    """Returns `x`. On a CPU it is stored first, so that it is not fused into a slow product."""
    return lax.optimization_barrier(x) if platform == "cpu" else x


def _as_digits(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Writes each float32 row of `x` as a few int8 rows, each 128 times finer than the one before.

    Returns them as [digits, rows, inputs], and the value of one unit of each as [digits, rows, 1].
    """
    unit = jnp.abs(x).max(axis=1, keepdims=True) / _LARGEST_DIGIT
    shifts = _DIGIT_BITS * np.arange(_DIGITS, dtype=np.int32)[::-1, None, None]
    fixed_point = jnp.round(x / jnp.where(unit == 0, 1, unit) * 2.0 ** int(shifts.max()))
    # With half the base added to each lower digit and then taken off, they lie around 0.
    is_lower = shifts < shifts.max()
    halves = np.int32(_DIGIT_BASE // 2) * is_lower
    number = lax.optimization_barrier(fixed_point.astype(jnp.int32) + (halves << shifts).sum())
    digits = ((number >> shifts) & np.where(is_lower, _DIGIT_BASE - 1, -1)) - halves
    return digits.astype(jnp.int8), unit * np.float32(2.0 ** (shifts - shifts.max()))


def int8_product(x: jax.Array, values: jax.Array, *, transposed: bool, platform: str) -> jax.Array:
    """The float32 product of a few rows `x` and int8 `values`, [inputs, outputs] or `transposed`.

    A CPU multiplies int8 by int8 quickly, so there a very few rows are written in int8 digits.
    Together they are as precise as float32, so no activation is rounded.
    """
    rows, inputs = x.shape
    no_batch: tuple[list[int], list[int]] = [], []
    summed = ([1], [1 if transposed else 0]), no_batch
    if platform != "cpu":
        return lax.dot_general(
            x, values.astype(x.dtype), summed, preferred_element_type=jnp.float32
        )
    if rows > _MOST_ROWS_IN_DIGITS or inputs > _MOST_INPUTS:
        wide = materialized(values.astype(jnp.float32), platform)
        return cpu_products.product(x.astype(jnp.float32), wide, *summed)
    digits, units = _as_digits(x.astype(jnp.float32))
    digits = lax.optimization_barrier(digits.reshape(-1, inputs))
    products = lax.dot_general(digits, values, summed, preferred_element_type=jnp.int32)
    terms = lax.optimization_barrier(products).reshape(_DIGITS, rows, -1) * units
    # Written out, the sum is one pass over the terms. As a reduction it is several times slower.
    return sum(terms[1:], start=terms[0])
