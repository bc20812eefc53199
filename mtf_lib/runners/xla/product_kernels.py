"""Products with a result that is wider than their operands. `equation` is einsum's."""

import jax
import jax.numpy as jnp
from jax import lax

from mtf_lib.runners.xla import cpu_products
from mtf_lib.runners.xla.fallbacks import compute_capability, report_fallback

_LEAST_CAPABILITY_FOR_FP8 = 8.9


def _on_a_cpu(x: jax.Array, y: jax.Array, equation: str) -> jax.Array:
    """The product in the form that a CPU computes fastest."""
    left, right, result = equation.replace("->", ",").split(",")
    batch = [letter for letter in left if letter in right and letter in result]
    summed = [letter for letter in left if letter not in result]
    free = [letter for letter in left + right if letter not in batch + summed]

    def axes(letters: list[str]) -> tuple[list[int], list[int]]:
        return list(map(left.index, letters)), list(map(right.index, letters))

    order = list(map((batch + free).index, result))
    return cpu_products.product(x, y, axes(summed), axes(batch), order)


def float32_product(x: jax.Array, y: jax.Array, *, equation: str, platform: str) -> jax.Array:
    """A product in which nothing is rounded to less than float32, whatever the program allows."""
    if platform == "cpu":
        return _on_a_cpu(x, y, equation)
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    return jnp.einsum(equation, x, y, precision=precision, preferred_element_type=jnp.float32)


def eight_bit_product(
    x: jax.Array, y: jax.Array, *, equation: str, formats: list[str], platform: str
) -> jax.Array:
    """The product of int8 values in int32, or in float32 that of bfloat16 ones that FP8 holds."""
    if x.dtype == jnp.int8:
        if platform == "cpu":
            return _on_a_cpu(x, y, equation)
        return jnp.einsum(equation, x, y, preferred_element_type=jnp.int32)
    lacks_fp8 = platform == "cuda" and compute_capability() < _LEAST_CAPABILITY_FOR_FP8
    if platform == "cpu" or lacks_fp8:
        report_fallback("The FP8 product", "this device has none", "It is emulated, with no gain")
        return float32_product(x, y, equation=equation, platform=platform)
    narrow = [operand.astype(name) for operand, name in zip((x, y), formats, strict=True)]
    return jnp.einsum(equation, *narrow, preferred_element_type=jnp.float32)
