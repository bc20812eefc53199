import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mtf_lib.runners.xla import cpu_products
from mtf_lib.runners.xla.cpu_products import product
from tests.commands import slow


@pytest.mark.parametrize("seeds", [range(12), slow(range(12, 200))])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_any_arrangement_of_axes_gives_numpys_einsum(dtype, seeds, monkeypatch):
    monkeypatch.setattr(cpu_products, "multiplies_bfloat16", lambda: True)
    for draws in map(np.random.default_rng, seeds):
        batch, summed, left_free, right_free = (
            list(x[: draws.integers(3)]) for x in ("ab", "cd", "ef", "gh")
        )
        sizes = dict(
            zip("abcdefgh", draws.choice([1, 2, 3, 16], 8, p=[0.2, 0.3, 0.3, 0.2]), strict=True)
        )
        names = [list(draws.permutation(batch + summed + x)) for x in (left_free, right_free)]
        natural = batch + [x for part in names for x in part if x in left_free + right_free]
        order = draws.permutation(len(natural)).tolist()
        operands = [jnp.asarray(draws.integers(-4, 4, [sizes[x] for x in n]), dtype) for n in names]
        axes = [tuple([n.index(x) for x in group] for n in names) for group in (summed, batch)]
        actual = jax.jit(lambda x, y, axes=axes, order=order: product(x, y, *axes, order))(
            *operands
        )
        equation = "{},{}->{}".format(*map("".join, [*names, [natural[n] for n in order]]))
        assert np.array_equal(actual, np.einsum(equation, *map(np.float32, operands))), equation


@pytest.mark.parametrize("limit", ["_LEAST_UNFUSED", "_TOO_LARGE_TO_TRANSPOSE"])
def test_a_large_transpose_stands_by_itself_or_is_left_out(limit, monkeypatch):
    monkeypatch.setattr(cpu_products, limit, 1000)
    draws = np.random.default_rng(0)
    x, dy = (np.float32(draws.integers(-4, 4, (3, 40, size))) for size in (50, 60))
    summed = [0, 1], [0, 1]
    compiled = jax.jit(lambda x, dy: product(x + 1, dy, summed, ([], []))).lower(x, dy).compile()
    assert np.array_equal(compiled(x, dy), np.einsum("abi,abo->io", x + 1, dy))
    assert (" call(" in compiled.as_text()) == (limit == "_LEAST_UNFUSED")
