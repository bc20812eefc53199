"""What stays float32: read from programs that are lowered for accelerators, and run on a CPU."""

import re

import jax
import ml_dtypes
import numpy as np
import pytest

from mtf_lib.compat.tensorflow import tf
from mtf_lib.core import products
from mtf_lib.core.layout import Placement
from mtf_lib.jobs.training.step import Update, training_step
from mtf_lib.layers.attention.attend import _Logits
from mtf_lib.layers.attention.full import SelfAttention
from mtf_lib.layers.matrices import FloatMatrix
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.layer import MixtureOfExperts
from mtf_lib.runners.xla import devices
from mtf_lib.runners.xla.executable import trace
from mtf_lib.runners.xla.lowering import lower
from mtf_lib.runners.xla.program import Program
from mtf_lib.runners.xla.scatter_kernels import rows_added
from tests.commands import slow
from tests.meshes import compute, normal, tiny_model


def lowered(platform, mesh="", dtype="float32", **update):
    experts = MixtureOfExperts(6, Experts(8))
    model = tiny_model(SelfAttention(2, 4), experts, layers=1, activation_dtype=dtype)
    program = lower(training_step(model, Update(**update), Placement.parse(mesh), 2, 8))
    program = Program.from_json(program.to_json())
    traced = trace(program, devices.arrange(program.mesh))
    return traced.lower(lowering_platforms=(platform,)).as_text()


def products_in(text):
    return re.findall(r"stablehlo\.dot(?:_general)? .*", text)


@pytest.mark.parametrize("platform", ["cuda", slow("tpu")])
def test_every_float32_product_asks_for_full_precision(platform):
    found = products_in(lowered(platform))
    assert len(found) > 20 and all("[HIGHEST, HIGHEST]" in line for line in found)


@pytest.mark.slow
def test_only_the_router_keeps_it_under_fast_float32():
    precise = [x for x in products_in(lowered("cuda", fast_float32=True)) if "HIGHEST" in x]
    assert len(precise) == 3 and all(re.search(r"[<x]6x", line) for line in precise)


@pytest.mark.slow
@pytest.mark.parametrize("traded", [False, True])
def test_devices_add_bfloat16_up_in_float32_unless_that_is_traded(traded):
    text = lowered("cuda", "batch:2,model:2", "bfloat16", bfloat16_sums=traded)
    types = re.findall(r'"stablehlo.all_reduce".*\n.*?tensor<(\w+)>', text)
    assert "f32" in types and ("bf16" in types) == traded


def test_bfloat16_logits_and_split_sums_are_rounded_no_more_than_on_one_device():
    x = normal(8, 64).astype(ml_dtypes.bfloat16)
    w = normal(16, 64, seed=1).astype(ml_dtypes.bfloat16)

    def fn(x, w):
        table = FloatMatrix(w.shape, [w.shape[-1]], w)
        attention = _Logits(None, None)(x, w, None)
        return {"output": table.logits(x), "attention": attention, "sum": table.apply(x)}

    inputs = {"x": ("batch d_kv", x), "w": ("memory_length d_kv", w)}
    found = compute(fn, inputs, "a:8", "d_kv:a")
    exact = np.float64(x) @ np.float64(w).T
    np.testing.assert_allclose(found["output"], exact, atol=1e-5)
    np.testing.assert_allclose(found["attention"], exact, atol=1e-5)
    np.testing.assert_array_equal(np.float32(found["sum"]), np.float32(exact.astype(x.dtype)))


def test_the_plain_float32_product_survives_rounded_operands(monkeypatch):
    einsum = tf.einsum

    def as_on_a_tpu(equation, *operands):
        return einsum(equation, *(tf.cast(tf.cast(x, tf.bfloat16), tf.float32) for x in operands))

    monkeypatch.setattr(tf, "einsum", as_on_a_tpu)
    x, y = normal(4, 64), normal(64, 4, seed=1)
    found = products.float32_product(tf.constant(x), tf.constant(y), "ab,bc->ac")
    np.testing.assert_allclose(found, np.float64(x) @ y, atol=1e-5)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_rows_are_added_up_by_index(platform):
    rows = normal(3, 20, 2, 4)
    index = np.random.default_rng(0).integers(-1, 6, (3, 20))
    expected = np.stack([rows[index == n].sum(0) for n in range(7)])
    found = jax.jit(lambda *given: rows_added(*given, count=7, platform=platform))(rows, index)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
def test_a_gpu_gets_no_scatter_that_adds_floats():
    adding = r'"stablehlo.scatter".*\n.*tensor<f32>.*\n.*stablehlo.add'
    assert re.search(adding, lowered("cpu")) and not re.search(adding, lowered("cuda"))
