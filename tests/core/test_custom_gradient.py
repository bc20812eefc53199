import re

import numpy as np
import pytest

from mtf_lib import Normal, UserError, custom_gradient, scan, weight
from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.layout import Placement
from tests.gradients import assert_close, expected_with_slopes, with_slopes
from tests.meshes import build, compute, normal

X, W = normal(4, 6), normal(6, seed=1)
INPUTS = {"x": ("batch units", X), "w": ("units", W)}
SPLIT = "a:2,b:2", "batch:a,units:b"


def test_the_given_gradient_takes_the_place_of_the_real_one():
    @custom_gradient
    def several(x, factor, w, ids, *, offset):
        def gradient(d_product, d_unused, d_ids):
            assert d_ids is None
            return mtf.transpose(d_product * factor + d_unused, x.shape.dims[::-1]), None, None

        return (x * w + offset, mtf.exp(x), ids + 1), gradient

    def fn(x, w):
        y, _, ids = several(x, -3, w, mtf.range(x.mesh, w.shape[0], tf.int32), offset=1)
        dx, dw = mtf.gradients([mtf.reduce_sum(mtf.sin(y))], [x, w])
        assert dw is None
        return {"y": y, "ids": ids, "dx": dx}

    y = X * W + 1
    expected = {"y": y, "ids": np.arange(1, 7), "dx": -3 * np.cos(y)}
    assert_close(compute(fn, INPUTS, *SPLIT), expected)


def test_a_gradient_can_be_differentiated_again():
    @custom_gradient
    def cube(x):
        return x * x * x, lambda dy: dy * x * x  # A third of the real one.

    def fn(x, w):
        (slope,) = mtf.gradients([mtf.reduce_sum(cube(x))], [x])
        return mtf.gradients([mtf.reduce_sum(slope)], [x])[0]

    assert_close(compute(fn, INPUTS), {"y": 2 * X})


def test_a_reversible_block_recovers_its_inputs_inside_a_loop():
    """Its gradient calls `mtf.gradients`: on new operations, and on those of the forward pass."""

    @custom_gradient
    def coupling(a, b, w):
        y = a + mtf.tanh(b * w)
        z = b + mtf.sin(y)

        def gradient(dy, dz):
            dy += mtf.gradients([z], [y], [dz])[0]
            recovered = mtf.stop_gradient(z - mtf.sin(y))
            db, dw = mtf.gradients([mtf.tanh(recovered * w)], [recovered, w], [dy])
            return dy, dz + db, dw

        return (y, z), gradient

    def fn(x, w):
        def step(state, _):
            return coupling(*state, w), None

        (y, z), _ = scan(step, (x, x), None, mtf.Dimension("depth", 2))
        return with_slopes({"y": y, "z": z}, x=x, w=w)

    def formula(x, w):
        y = z = x
        for _ in range(2):
            y = y + np.tanh(z * w)
            z = z + np.sin(y)
        return {"y": y, "z": z}

    assert_close(compute(fn, INPUTS, *SPLIT), expected_with_slopes(formula, x=X, w=W))


def declared(x, name="scale"):
    return weight(x.mesh, name, x.shape.dims[1:], Normal(1))


def same(dy):
    return dy


def differentiate(function):
    """Builds `function(x, around)`, where `around` holds tensors that are no arguments."""

    def fn(x, w):
        around = {"input": w, "weight": mtf.exp(declared(x, "outer"))}
        y = custom_gradient(function)(x, around)
        return mtf.gradients([mtf.reduce_sum(y)], [x])[0]

    return build(fn, INPUTS, Placement())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, _: (x * declared(x), same), "would keep scale from learning"),
        (lambda x, around: (x * around["weight"], same), "would keep outer from learning"),
        (lambda x, around: (x * around["input"], same), "not among its positional arguments"),
        (lambda x, _: (x, lambda dy: dy * declared(x)), "would be a new weight"),
        (lambda x, _: x, "must return (y, gradient)"),
        (lambda x, _: (x, x), "must return (y, gradient)"),
        (lambda x, _: (x, lambda dy: (dy, dy)), "argument: 1, not 2"),
        (lambda x, _: (x, lambda dy, other: dy), "must take one argument for each"),
        (lambda x, _: (x, mtf.reduce_sum), "for tensor argument 1, not Shape[] in float32"),
        (lambda x, _: (x, mtf.to_int32), "in int32"),
        (lambda x, _: (x, lambda dy: 0.0), "not 0.0"),
    ],
)
def test_a_mistake_is_named(function, message):
    with pytest.raises(UserError, match=re.escape(message)):
        differentiate(function)


def test_what_has_no_gradient_to_lose_may_be_captured():
    def function(x, around):
        state = mtf.get_variable(x.mesh, "state", [], trainable=False)
        mask = mtf.to_float(mtf.greater(around["input"], 0))
        return x * mtf.stop_gradient(around["weight"]) * mask + state, same

    differentiate(function)


def test_a_captured_state_of_a_scan_is_refused():
    def fn(x, w):
        def step(h, v):
            return custom_gradient(lambda v: (v + h, same))(v), None

        return scan(step, mtf.zeros(x.mesh, []), x, "units")[0]

    with pytest.raises(UserError, match="not among its positional arguments"):
        build(fn, INPUTS, Placement())
