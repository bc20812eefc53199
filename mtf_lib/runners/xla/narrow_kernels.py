"""Kernels for narrow weights. A CPU has no fast product for a weight that is cast on the way in."""

import jax
import jax.numpy as jnp
from jax import lax

# Three digits are within 6.1e-8 of a row's largest entry. Float32 rounds that by up to 6.0e-8.
_DIGITS = 3
_LARGEST_DIGIT = 127
_DIGIT_BASE = 2 * _LARGEST_DIGIT
# Longer sums of products of digits could overflow int32.
_MOST_INPUTS = 2**17


def materialized(x: jax.Array, platform: str) -> jax.Array:
    """Returns `x`. On a CPU it is stored first, so that it is not fused into a slow product."""
    return lax.optimization_barrier(x) if platform == "cpu" else x


def _as_digits(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Writes each float32 row of `x` as a few int8 rows, each 254 times finer than the one before.

    Returns them as [digits, rows, inputs], and the value of one unit of each as [digits, rows, 1].
    """
    unit = jnp.abs(x).max(axis=1, keepdims=True) / _LARGEST_DIGIT
    rest = x / jnp.where(unit == 0, 1, unit)
    digits = []
    for _ in range(_DIGITS):
        digit = jnp.round(rest)
        digits.append(digit.astype(jnp.int8))
        rest = (rest - digit) * _DIGIT_BASE
    units = [unit / _DIGIT_BASE**place for place in range(_DIGITS)]
    return jnp.stack(digits), jnp.stack(units)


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
    digits, units = _as_digits(x.astype(jnp.float32))
    digits = lax.optimization_barrier(digits.reshape(-1, inputs))
    products = lax.dot_general(digits, values, summed, preferred_element_type=jnp.int32)
    terms = lax.optimization_barrier(products).reshape(_DIGITS, rows, -1) * units
    # Written out, the sum is one pass over the terms. As a reduction it is several times slower.
    return sum(terms[1:], start=terms[0])
