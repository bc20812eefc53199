"""Splash attention and Triton's run in Pallas's interpreter. cuDNN's is only lowered."""

import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from mtf_lib.compat.tensorflow import tf
from mtf_lib.core import fused_attention
from mtf_lib.core.layout import Placement
from mtf_lib.jobs.training.step import Update, training_step
from mtf_lib.layers.attention.full import SelfAttention
from mtf_lib.runners.xla import attention_kernels, devices, fallbacks
from mtf_lib.runners.xla.executable import trace
from mtf_lib.runners.xla.lowering import lower
from tests.commands import slow
from tests.meshes import normal, tiny_model

SPLASH = functools.partial(attention_kernels.by_splash, interpret=True)
TRITON = functools.partial(attention_kernels.by_triton, interpret=True)
needs_triton = pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="JAX has no such kernel")
CAUSAL = {"causal": True}
WINDOW = {"causal": True, "window": 7, "cap": 2.0}


def formula(query, key, value, segment, causal, window=None, cap=None):
    """Example by example and head by head, for TensorFlow to differentiate."""

    def one(row, head, part):
        shared = head * key.shape[2] // query.shape[2]
        logits = query[row, part, head] @ tf.transpose(key[row, part, shared])
        logits = cap * tf.tanh(logits / cap) if cap else logits
        hidden = np.full(logits.shape, -np.inf, np.float32)
        later = np.triu(hidden, 1) + (np.tril(hidden, -window) if window else 0)
        return tf.nn.softmax(logits + later if causal else logits) @ value[row, part, shared]

    def whole(row, head):
        edges = [0, *np.flatnonzero(np.diff(segment[row])) + 1, None]
        return tf.concat([one(row, head, x) for x in map(slice, edges, edges[1:])], 0)

    heads = range(query.shape[2])
    return tf.stack([tf.stack([whole(row, h) for h in heads], 1) for row in range(len(segment))])


@pytest.mark.parametrize(
    ("form", "length", "groups", "rule"),
    [
        (None, 24, 2, CAUSAL),
        (None, 24, 1, {"causal": False}),
        (None, 24, 2, WINDOW),
        slow(functools.partial(attention_kernels.in_blocks, on_cpu=True), 100, 2, CAUSAL),
        slow(attention_kernels.in_blocks, 300, 4, CAUSAL),
        (attention_kernels.in_blocks, 100, 2, CAUSAL),
        (attention_kernels.in_blocks, 100, 2, WINDOW),
        slow(attention_kernels.in_blocks, 24, 1, {"causal": False, "cap": 0.5}),
        pytest.param(TRITON, 192, 2, CAUSAL, marks=[pytest.mark.slow, needs_triton]),
        pytest.param(TRITON, 64, 1, {"causal": False}, marks=[pytest.mark.slow, needs_triton]),
        slow(SPLASH, 384, 2, CAUSAL),
        slow(SPLASH, 256, 2, WINDOW),
        slow(SPLASH, 128, 1, {"causal": False}),
    ],
)
def test_values_and_gradients_follow_the_formula(form, length, groups, rule):
    """None is the plain form."""
    shapes = [(2, length, heads, 64) for heads in (4, groups, groups, 4)]
    *inputs, dy = (normal(*shape, seed=n) / 2 for n, shape in enumerate(shapes))
    edges = [length // 7, length // 2, length - 3]
    segment = np.int32([np.searchsorted(edges, np.arange(length)) + 1, np.ones(length)]) % 4
    tensors = list(map(tf.constant, inputs))
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        y = formula(*tensors, segment, **rule)
    expected = [y, *tape.gradient(y, tensors, tf.constant(dy))]
    if form:
        y, backward = jax.vjp(functools.partial(form, segment=segment, **rule), *inputs)
        actual = [y, *backward(dy)]
    else:
        actual = [fused_attention.attention(*tensors, segment, **rule)]
        actual += fused_attention.attention_gradient(*tensors, segment, tf.constant(dy), **rule)
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


def lowered_for(platform, dtype="bfloat16", dropout_rate=0.0):
    """The StableHLO text of a small model's training step, for a platform that need not be here."""
    attention = SelfAttention(4, 64, 2, dropout_rate=dropout_rate)
    model = tiny_model(attention, layers=1, max_length=256, activation_dtype=dtype)
    program = lower(training_step(model, Update(), Placement.parse("batch:2,model:2"), 4, 256))
    traced = trace(program, devices.arrange(program.mesh))
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.slow
def test_a_tpu_gets_splash_attention_unless_there_is_dropout():
    text = lowered_for("tpu")
    assert all(f"splash_mha_{name}" in text for name in ("fwd", "dq", "dkv"))
    assert "splash" not in lowered_for("tpu", dropout_rate=0.1)


@pytest.mark.slow
def test_a_gpu_gets_cudnn_if_it_has_it(monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    assert "cudnn" not in lowered_for("cuda") or jax.default_backend() == "gpu"
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    text = lowered_for("cuda")
    assert "__cudnn$fmhaScaleBiasSoftmax" in text and "SoftmaxBackward" in text
    assert "cudnn" not in lowered_for("cuda", "float32")
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(compute_capability="7.5")])
    assert "cudnn" not in lowered_for("cuda")


@needs_triton
def test_long_rows_on_a_gpu_get_no_mask_and_a_refusal_is_said_once(monkeypatch):
    warnings = []
    monkeypatch.setattr(
        fallbacks.log, "warning", lambda text, *words: warnings.append(text % words)
    )
    fallbacks.report_fallback.cache_clear()

    def chosen(platform, length, **rule):
        x = jax.ShapeDtypeStruct((1, length, 2, 64), "bfloat16")
        segment = jax.ShapeDtypeStruct((1, length), "int32")
        return attention_kernels._choose_kernel(platform, x, x, x, segment, CAUSAL | rule)

    assert chosen("cuda", 8192) is attention_kernels.by_triton and not warnings
    for _ in range(2):
        chosen("cuda", 8192, cap=30.0)
        chosen("tpu", 100)
        chosen("cpu", 100)
    assert len(warnings) == 2 and "no soft cap" in warnings[0] and "128 divides" in warnings[1]
