"""What each marker in a program stands for.

A collective works among the devices that differ only along the mesh axes `axes`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mtf_lib.runners.xla.attention_kernels import attention, attention_gradient
from mtf_lib.runners.xla.cache_kernels import inherited, overwritten
from mtf_lib.runners.xla.grouped_kernels import grouped_outer_product, grouped_product
from mtf_lib.runners.xla.narrow_kernels import int8_product, materialized
from mtf_lib.runners.xla.product_kernels import eight_bit_product, float32_product
from mtf_lib.runners.xla.scatter_kernels import rows_added
from mtf_lib.runners.xla.unfused import kept_apart


def all_reduce(x: jax.Array, axes: list[str], reduction: str) -> jax.Array:
    """Gives each device the 'SUM', 'MAX' or 'MIN' of all the devices' slices."""
    reduce: Any = {"SUM": lax.psum, "MAX": lax.pmax, "MIN": lax.pmin}[reduction]
    return reduce(x, tuple(axes))


def all_gather(x: jax.Array, axes: list[str], join: int) -> jax.Array:
    """Gives each device all the devices' slices, concatenated along the dimension `join`."""
    return lax.all_gather(x, tuple(axes), axis=join, tiled=True)


def reduce_scatter(x: jax.Array, axes: list[str], split: int) -> jax.Array:
    """Sums the devices' slices, and gives each its share of the sum along the dimension `split`."""
    return lax.psum_scatter(x, tuple(axes), scatter_dimension=split, tiled=True)


def all_to_all(x: jax.Array, axes: list[str], split: int, join: int) -> jax.Array:
    """Cuts `x` along `split` into a piece for each device, and joins what arrives along `join`.

    The devices are those along the mesh axes `axes`. `split` and `join` are dimensions of `x`.
    """
    return lax.all_to_all(x, tuple(axes), split, join, tiled=True)


def permute(x: jax.Array, axes: list[str], pairs: list[list[int]]) -> jax.Array:
    """Sends `x` between (source, target) `pairs` of devices along the mesh axes `axes`.

    A device that is no target gets zeros.
    """
    return lax.ppermute(x, tuple(axes), [(source, target) for source, target in pairs])


def tied(x: jax.Array, event: jax.Array, platform: str) -> jax.Array:
    """Returns `x`, in such a way that the compiler must compute `event` first.

    Other platforms honour a barrier. The compiler for CPUs drops it, and then merges what is
    recomputed with the original. So there `x` passes through a test of `event` that the compiler
    cannot settle, and that fails only in a step that NaN has already ruined.
    """
    if platform != "cpu":
        return x
    ruined = jnp.nan if jnp.issubdtype(x.dtype, jnp.floating) else 0
    return jnp.where(jnp.isnan(event.ravel()[0]), jnp.full_like(x, ruined), x)


KERNELS: dict[str, Callable[..., Any]] = {
    "all_reduce": all_reduce,
    "all_gather": all_gather,
    "reduce_scatter": reduce_scatter,
    "all_to_all": all_to_all,
    "permute": permute,
}
# These are also told the platform, such as "cpu", "cuda" or "tpu".
PLATFORM_KERNELS: dict[str, Callable[..., Any]] = {
    "tied": tied,
    "kept_apart": kept_apart,
    "materialized": materialized,
    "int8_product": int8_product,
    "float32_product": float32_product,
    "eight_bit_product": eight_bit_product,
    "rows_added": rows_added,
    "overwritten": overwritten,
    "inherited": inherited,
    "attention": attention,
    "attention_gradient": attention_gradient,
    "grouped_product": grouped_product,
    "grouped_outer_product": grouped_outer_product,
}
