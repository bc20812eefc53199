import jax.numpy as jnp
import numpy as np
import pytest

from mtf_lib.runners.xla.cache_kernels import inherited, overwritten
from tests.meshes import normal

pytestmark = pytest.mark.parametrize("platform", ["cpu", "tpu"])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_one_entry_is_overwritten(axis, platform):
    buffer = normal(3, 4, 5)
    new = np.take(normal(3, 4, 5, seed=1), [0], axis)
    expected = buffer.copy()
    expected[(slice(None),) * axis + ([2],)] = new
    actual = overwritten(jnp.asarray(buffer), new, 2, axis, platform)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("last", [2, 5, 6, 11])
def test_beams_get_their_parents_caches(last, platform):
    cache = normal(2, 1, 2, 12, 4).repeat(3, 1)
    parent = np.array([[2, 0, 1], [1, 1, 0]])
    cache[..., 2 : last + 1, :] = normal(2, 3, 2, last - 1, 4, seed=1)
    actual = inherited(jnp.asarray(cache), parent, last, 2, platform)
    np.testing.assert_array_equal(
        actual, [row[parents] for row, parents in zip(cache, parent, strict=True)]
    )
