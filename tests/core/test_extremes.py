"""The gradient of a maximum reaches exactly one entry, however its input is computed or split."""

import numpy as np
import pytest

from mtf_lib import mtf, parts
from tests.commands import slow
from tests.meshes import compute, normal


@pytest.mark.parametrize("layout", ["run:a,channels:b", slow("batch:a,length:b")])
def test_one_entry_gets_the_gradient(layout):
    x = normal(2, 32, 4, 4)
    x[0, :, 3] = x[0, :, 1]

    def slopes(x):
        y = parts.LayerNorm()(x) * 1.37 + 0.21
        batch, length, run, _ = y.shape
        largest = mtf.reduce_max(y, reduced_dim=run)
        least = mtf.reduce_min(y, output_shape=[length, batch])
        of_largest, of_least = (
            mtf.gradients([mtf.reduce_sum(z)], [y])[0] for z in (largest, least)
        )
        return {"y": y, "largest": of_largest, "least": of_least}

    found = compute(slopes, {"x": ("batch length run channels", x)}, "a:2,b:2", layout)
    y = found["y"]
    assert (found["largest"] == np.eye(4)[y.argmax(2)].swapaxes(2, 3)).all()
    assert (found["least"] == np.eye(16)[y.reshape(2, 32, 16).argmin(2)].reshape(y.shape)).all()
