import numpy as np

import mtf_lib
from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.microbatches import Microbatch
from mtf_lib.core.random import RandomStream
from tests.meshes import compute

DIMS = [mtf.Dimension("batch", 64), mtf.Dimension("d_ff", 512)]


def draws(seed):
    random = RandomStream(seed)
    return {
        "first": random.uniform("a", DIMS),
        "again": random.uniform("a", DIMS),
        "other": random.uniform("b", DIMS),
        "next_seed": RandomStream(seed + 1).uniform("a", DIMS),
        "normal": random.normal("c", DIMS),
        "mask": random.bernoulli("d", DIMS, 0.3),
    }


def test_bits_do_not_depend_on_the_layout():
    whole = compute(draws, {"seed": ("", 3)})
    split = compute(draws, {"seed": ("", 3)}, "x:2,y:2,z:2", "batch:z+x,d_ff:y")
    for name in "first", "again", "mask":
        np.testing.assert_array_equal(split[name], whole[name])


def test_draws_have_their_distributions_and_are_independent():
    found = compute(draws, {"seed": ("", 3)})
    first = found["first"]
    assert 0 < first.min() < first.max() < 1
    np.testing.assert_allclose(np.histogram(first, 8, (0, 1))[0] / first.size, 1 / 8, atol=0.01)
    np.testing.assert_allclose([found["normal"].mean(), found["normal"].std()], [0, 1], atol=0.02)
    assert abs(found["mask"].mean() - 0.3) < 0.01
    others = [found[name] for name in ("again", "other", "next_seed")]
    for other in *others, np.roll(first, 1, 0), np.roll(first, 1, 1):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.025


def test_a_microbatch_draws_what_the_whole_batch_would():
    def fn(seed, index):
        whole = RandomStream(seed).bits("a", DIMS)
        seed.graph.microbatch = Microbatch(index, DIMS[0].size // 8)
        part = RandomStream(seed).bits("a", [mtf.Dimension("batch", 8), DIMS[1]])
        return {"whole": whole, "part": part}

    found = compute(fn, {"seed": ("", 0), "index": ("", 2)})
    np.testing.assert_array_equal(found["part"], found["whole"][16:24])


def test_a_uniform_value_in_bfloat16_stays_below_its_end():
    def largest(x):
        shape = [mtf.Dimension("draws", 8192)]
        return mtf.reduce_max(mtf.to_float(mtf.random_uniform(x.mesh, shape, dtype=tf.bfloat16)))

    assert mtf_lib.run(largest, {"x": ("batch", np.zeros(1))}, mesh="batch:1") == 1 - 2**-8
