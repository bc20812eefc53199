"""Measuring how fast the devices multiply, read their memory and add up over each axis."""

import functools
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from mtf_lib.runners.xla.kernels import all_reduce
from mtf_lib.runners.xla.product_kernels import float32_product

_REPEATS = 5


def _seconds(mesh: Mesh, fn: Callable[[jax.Array], jax.Array], side: int, dtype: str) -> float:
    """The least time in which all the devices apply `fn` to a square matrix of their own."""
    spec = PartitionSpec(mesh.axis_names)
    on_mesh = functools.partial(jax.shard_map, mesh=mesh, out_specs=spec, check_vma=False)

    def random_matrix() -> jax.Array:
        # A GPU multiplies zeros faster than real values.
        return jnp.sin(jnp.arange(side * side, dtype=jnp.float32)).reshape(side, side).astype(dtype)

    x = jax.jit(on_mesh(random_matrix, in_specs=()))()
    compiled = jax.jit(on_mesh(fn, in_specs=spec))
    times = timeit.repeat(lambda: compiled(x).block_until_ready(), number=1, repeat=1 + _REPEATS)
    return min(times)


def measure(mesh: Mesh) -> dict[str, Any]:
    """The `rates` of a report. Every device works at once, as it would in a job."""
    platform = mesh.devices.flat[0].platform
    side = 1024 if platform == "cpu" else 8192
    matrix_bytes = 4 * side * side

    def square(x: jax.Array) -> jax.Array:
        return float32_product(x, x, equation="ab,bc->ac", platform=platform)

    def sum_over(axis: str) -> Callable[[jax.Array], jax.Array]:
        return functools.partial(all_reduce, axes=[axis], reduction="SUM")

    return {
        "products": {
            dtype: 2 * side**3 / _seconds(mesh, square, side, dtype)
            for dtype in ("float32", "bfloat16")
        },
        # It is read once and written once, and is larger than any cache.
        "memory": 2 * 4 * matrix_bytes / _seconds(mesh, jnp.negative, 2 * side, "float32"),
        "all_reduce": {
            axis: matrix_bytes / _seconds(mesh, sum_over(axis), side, "float32")
            for axis, size in mesh.shape.items()
            if size > 1
        },
    }
