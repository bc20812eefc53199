"""What `mtf.while_loop` reads from outside, on a mesh."""

import numpy as np
import pytest

import mtf_lib
from mtf_lib import mtf
from mtf_lib.compat.tensorflow import tf
from mtf_lib.core import ops

VALUES = np.arange(4, dtype=np.float32)


def twice(step, start):
    zero = mtf.constant(start.mesh, 0, dtype=tf.int32)
    return mtf.while_loop(
        lambda n, _: mtf.less(n, 2), lambda n, x: [n + 1, step(x)], [zero, start]
    )[1]


def test_a_sum_over_devices_is_read_both_in_a_loop_and_after_it():
    def added(x):
        total = mtf.reduce_sum(x)
        return twice(lambda y: y + total, x) + total

    found = mtf_lib.run(added, {"x": ("batch", VALUES)}, mesh="batch:2")
    np.testing.assert_array_equal(found, VALUES + 3 * 6)


def test_a_layout_is_checked_inside_a_loop():
    def looked_up(table, ids):
        return twice(lambda y: y + ops.take(table, ids), mtf.to_float(ids))

    inputs = {"table": ("vocab", VALUES), "ids": ("batch", np.int32(VALUES))}
    with pytest.raises(mtf_lib.UserError, match="'vocab'"):
        mtf_lib.run(looked_up, inputs, mesh="x:2", layout="batch:x,vocab:x")
