import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mtf_lib.compat.tensorflow import mtf
from tests.meshes import compute

SHAPES = [(8, 8), (4, 16), (64,), (4, 4, 4), (2, 8, 4)]


@st.composite
def split_shapes(draw, prefix):
    sizes = draw(st.sampled_from(SHAPES))
    axes = [[] for _ in sizes]
    for axis in draw(st.permutations("xyz")):
        index = draw(st.integers(-1, len(sizes) - 1))
        if index >= 0 and sizes[index] > 2 ** len(axes[index]):
            axes[index].append(axis)
    dims = [mtf.Dimension(f"{prefix}{n}", size) for n, size in enumerate(sizes)]
    return dims, [f"{d.name}:{'+'.join(a)}" for d, a in zip(dims, axes, strict=True) if a]


def check_reshape(old, new):
    assume(old[1] or new[1])
    x = np.arange(64, dtype=np.float32).reshape([dim.size for dim in old[0]]) + 1 / 3
    inputs = {"x": (" ".join(dim.name for dim in old[0]), x)}
    layout = ",".join(old[1] + new[1])
    y = compute(lambda x: mtf.reshape(x, new[0]), inputs, "x:2,y:2,z:2", layout)["y"]
    np.testing.assert_array_equal(y, x.reshape([dim.size for dim in new[0]]))


@settings(max_examples=15)
@given(split_shapes("old"), split_shapes("new"))
def test_a_reshape_keeps_every_value_in_place(old, new):
    check_reshape(old, new)


@pytest.mark.slow
@settings(max_examples=300)
@given(split_shapes("old"), split_shapes("new"))
def test_many_more_reshapes(old, new):
    check_reshape(old, new)
