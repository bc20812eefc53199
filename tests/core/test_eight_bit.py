"""Products in int8 and FP8, against NumPy and `ml_dtypes`."""

import ml_dtypes
import numpy as np
import pytest

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import eight_bit
from mtf_lib.core.layout import Placement
from mtf_lib.jobs.training.step import Update, training_step
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.layer import MixtureOfExperts
from mtf_lib.system.errors import UserError
from tests.meshes import build, compute, normal, tiny_model

# Magnitudes from 1 down to below FP8's smallest.
X = normal(8, 32) * np.logspace(0, -7, 32, dtype=np.float32)
X[3] = 0
WEIGHTS = normal(32, 16, seed=1)
DY = normal(8, 16, seed=2)
INPUTS = {"x": ("batch d_model", X), "w": ("d_model d_ff", WEIGHTS), "dy": ("batch d_ff", DY)}
TYPES = {"int8": (np.int8, np.int8), "fp8": (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)}


def rounded(x, axis, dtype):
    largest = 127 if dtype is np.int8 else float(ml_dtypes.finfo(dtype).max)
    scale = np.maximum(np.abs(x).max(axis, keepdims=True), np.float32(1e-30)) * np.float32(
        1 / largest
    )
    values = np.round(x / scale) if dtype is np.int8 else x / scale
    return values.astype(dtype).astype(np.float64) * scale


def with_gradients(setting):
    def fn(x, w, dy):
        y = eight_bit.product(x, w, dy.shape, setting)
        dx, dw = mtf.gradients([y], [x, w], [dy])
        return {"y": y, "dx": dx, "dw": dw}

    return fn


@pytest.mark.parametrize("setting", TYPES)
def test_split_products_follow_the_formula(setting):
    of_values, of_gradients = TYPES[setting]
    found = compute(with_gradients(setting), INPUTS, "a:2,b:2,c:2", "batch:a,d_model:b,d_ff:c")
    expected = {
        "y": rounded(X, 1, of_values) @ rounded(WEIGHTS, 0, of_values),
        "dx": rounded(DY, 1, of_gradients) @ rounded(WEIGHTS, 1, of_values).T,
        "dw": X.T @ DY,
    }
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=1e-5)
    assert np.abs(found["y"] - X @ WEIGHTS).max() > 1e-3


@pytest.mark.parametrize(("mesh", "layout"), [("a:8", "d_model:a"), ("a:4,b:2", "d_ff:a,batch:b")])
def test_int8_products_have_the_same_bits_on_any_mesh(mesh, layout):
    whole = compute(with_gradients("int8"), INPUTS)
    split = compute(with_gradients("int8"), INPUTS, mesh, layout)
    for name in "y", "dx":
        np.testing.assert_array_equal(split[name], whole[name])


def test_the_setting_rounds_hidden_matrices_and_experts_but_no_router_or_table():
    model = tiny_model(feed_forward=MixtureOfExperts(2, Experts(8)), layers=1)
    graph = training_step(model, Update(products="int8"), Placement(), 2, 8).graph
    rounding = [op for op in graph.operations if getattr(op, "kind", "") == "eight_bit_product"]
    assert len(rounding) == 2 * (4 + 2)  # Of attention and of the experts, forward and backward.


def test_a_sum_that_could_overflow_is_refused():
    size = eight_bit.MAX_SUMMED + 1
    inputs = {"x": ("long", np.zeros(size)), "w": ("long", np.zeros(size))}
    with pytest.raises(UserError, match="at most 131,072 terms"):
        build(lambda x, w: eight_bit.product(x, w, mtf.Shape([]), "int8"), inputs, Placement())
