import numpy as np
import pytest

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.random import RandomStream
from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.rules import TokenRules
from tests.meshes import compute

# Id 0 is banned, and ids 6 and 7 are filler, though they have the highest logits.
WEIGHTS = np.array([50, 8, 4, 4, 3, 1, 50, 50], np.float32)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(0), [1, 0, 0, 0, 0]),
        (Sampling(1), [8, 4, 4, 3, 1]),
        (Sampling(0.5), [64, 16, 16, 9, 1]),
        (Sampling(top_k=2), [8, 4, 4, 0, 0]),
        (Sampling(top_p=0.85), [8, 4, 4, 3, 0]),
        (Sampling(top_k=4, top_p=0.41), [1, 0, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_frequencies(sampling, expected):
    batch = mtf.Dimension("batch", 8192)

    def fn(logits):
        random = RandomStream(ops.indices(logits.mesh, batch))
        return sampling.choose(
            mtf.broadcast(logits, [batch, *logits.shape]), TokenRules(6, banned=(0,)), random
        )

    ids = compute(fn, {"logits": ("vocab", np.log(WEIGHTS))}, "batch:2,model:2")["y"]
    shares = np.array([0, *expected, 0, 0]) / sum(expected)
    found = np.bincount(ids, minlength=8) / batch.size
    np.testing.assert_allclose(found, shares, atol=0.02)
    assert not found[shares == 0].any()
