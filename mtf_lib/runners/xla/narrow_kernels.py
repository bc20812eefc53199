"""Kernels for narrow weights. A CPU has no fast product for a weight that is cast on the way in."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mtf_lib.runners.xla.cpu_products import cpu_has
from mtf_lib.runners.xla.unfused import unfused

# Four digits of 7 bits hold more than float32's 24.
_DIGITS = 4
_DIGIT_BITS = 7
_DIGIT_BASE = 2**_DIGIT_BITS
_LARGEST_DIGIT = 127
# Longer sums of products of digits could overflow int32.
_MOST_INPUTS = 2**17
# Without instructions for int8, the digits of more rows take longer than the rows as floats.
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


def _summed_terms(x: jax.Array, values: jax.Array) -> jax.Array:
    """The product of [rows, inputs] and int8 [inputs, outputs], written as a sum of its terms."""
    return unfused(lambda x, values: (x[:, :, None] * values.astype(x.dtype)).sum(1), x, values)


@functools.cache
def _sums_terms_quickly(rows: int, inputs: int, outputs: int) -> bool:
    """Whether this compiler does `_summed_terms` in one kernel, without storing the terms."""
    if rows <= _MOST_ROWS_IN_DIGITS or not cpu_has("avx2") or cpu_has("vnni"):
        return False
    x = jax.ShapeDtypeStruct((rows, inputs), jnp.float32)
    values = jax.ShapeDtypeStruct((inputs, outputs), jnp.int8)
    compiled: Any = jax.jit(_summed_terms).lower(x, values).compile()
    stores_little = compiled.memory_analysis().temp_size_in_bytes < inputs * outputs
    return stores_little and "ynn_fusion" in compiled.as_text()


def int8_product(x: jax.Array, values: jax.Array, *, transposed: bool, platform: str) -> jax.Array:
    """The float32 product of a few rows `x` and int8 `values`, [inputs, outputs] or `transposed`.

    A CPU multiplies int8 by int8 quickly, so there each row is written in int8 digits. Together
    they are as precise as float32, so no activation is rounded.
    """
    rows, inputs = x.shape
    summed = ((1,), (1 if transposed else 0,)), ((), ())
    if platform != "cpu" or inputs > _MOST_INPUTS:
        wide = materialized(values.astype(x.dtype), platform)
        return lax.dot_general(x, wide, summed, preferred_element_type=jnp.float32)
    if not transposed and _sums_terms_quickly(rows, *values.shape):
        return _summed_terms(x.astype(jnp.float32), values)
    digits, units = _as_digits(x.astype(jnp.float32))
    digits = lax.optimization_barrier(digits.reshape(-1, inputs))
    products = lax.dot_general(digits, values, summed, preferred_element_type=jnp.int32)
    terms = lax.optimization_barrier(products).reshape(_DIGITS, rows, -1) * units
    # Written out, the sum is one pass over the terms. As a reduction it is several times slower.
    return sum(terms[1:], start=terms[0])
