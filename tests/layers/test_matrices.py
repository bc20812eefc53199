"""Narrow and adapted matrices, against a float model with the weights that they stand for."""

import zlib

import jax.numpy as jnp
import numpy as np
import pytest

from mtf_lib import parts
from mtf_lib.api.runtime import named_arrays, step_inputs
from mtf_lib.core.layout import DEFAULT_LAYOUT
from mtf_lib.core.variable import as_weights, narrow_forms
from mtf_lib.core.weight_settings import WeightSettings
from mtf_lib.runners.xla.narrow_kernels import int8_product
from tests.commands import slow
from tests.layers.stacks import on_packed_rows
from tests.meshes import ROWS, assert_same, build, make_runner, normal

INPUTS = {"x": ("batch length d_model", normal(4, 8, 16)), **ROWS}
ATTENTION = parts.SelfAttention(2, 8)
DENSE = parts.FeedForward(96, gated=True)
DROPLESS = parts.MixtureOfExperts(2, parts.Experts(32), capacity_factor=None)
WITH_CAPACITY = parts.MixtureOfExperts(2, parts.Experts(32), eval_capacity_factor=2.0)
LORA = parts.LoRA(2, alpha=3.0)
SPLIT = "batch:2,model:2", DEFAULT_LAYOUT
STORED = "batch:2,model:2", f"{DEFAULT_LAYOUT},stored.d_model:batch"


def random_weight(name, variable):
    return normal(*variable.shape.to_integer_list, seed=zlib.crc32(name.encode())) / 4


def run(stack, settings, values_of, mesh="", layout=DEFAULT_LAYOUT):
    """The stack's result and gradients, with the values that `values_of(variables)` gives."""

    def fn(x, **rows):
        x.graph.weight_settings = settings
        return on_packed_rows(stack)(x, **rows)

    runner = make_runner(mesh, layout)
    step = build(fn, INPUTS, runner.placement, gradients=True)
    values = values_of(step.variables)
    runner.restore(list(step.variables.values()), lambda name, index: values[name][index])
    return runner.run(step, step_inputs(named_arrays(INPUTS)))


@pytest.mark.parametrize(
    ("format", "lora", "feed_forward", "stack_settings", "placement"),
    [
        ("int8", LORA, DENSE, {}, SPLIT),
        slow("int4", LORA, DROPLESS, {}, STORED),
        slow("int4", None, DENSE, {}, SPLIT),
        slow("int4", LORA, DENSE, {"loop": True}, STORED),
        slow("int8", LORA, WITH_CAPACITY, {"recompute": True}, SPLIT),
        slow("int8", None, DENSE, {"loop": True}, ("all:2", "d_model:all")),
        slow("bfloat16", LORA, DROPLESS, {"loop": True}, STORED),
        slow("float32", LORA, WITH_CAPACITY, {"loop": True}, STORED),
    ],
)
def test_it_computes_with_the_weights_that_it_stands_for(
    format, lora, feed_forward, stack_settings, placement
):
    block = parts.Block([("attention", ATTENTION), ("feed_forward", feed_forward)])
    stack = parts.Stack(block, 2 if stack_settings else 1, **stack_settings)
    floats = {}

    def stored(variables):
        floats.update({k: random_weight(k, x) for k, x in as_weights(variables).items()})
        arrays = dict(floats)
        for name, form in narrow_forms(variables).items():
            encoded = form.encode(floats[name])
            arrays |= {form.array_names(name)[part]: x for part, x in encoded.items()}
            floats[name] = form.decode(encoded)
        return arrays

    def merged(variables):
        values = {}
        for name, x in variables.items():
            values[name] = floats[name]
            if f"{name}/lora_a" in floats:
                copies = x.shape.to_integer_list[: int("/experts/" in name)]
                down = floats[f"{name}/lora_a"].reshape(*copies, -1, 2)
                up = floats[f"{name}/lora_b"].reshape(*copies, 2, -1)
                values[name] = floats[name] + 1.5 * (down @ up).reshape(floats[name].shape)
        return values

    found = run(stack, WeightSettings(format, lora=lora), stored, *placement)
    plain_stack = parts.Stack(block, stack.num_layers)
    expected = run(plain_stack, WeightSettings(), merged)
    assert_same(
        {key: found[key] for key in ("y", "d/x")},
        {key: expected[key] for key in ("y", "d/x")},
        5e-5,
    )
    if lora and not stack.loop:
        name = "block_0/attention/query"
        d_merged = expected[f"d/{name}"].reshape(16, -1)
        d_up = 1.5 * floats[f"{name}/lora_a"].T @ d_merged
        np.testing.assert_allclose(
            found[f"d/{name}/lora_b"].reshape(2, -1), d_up, atol=1e-4 * np.abs(d_up).max()
        )
        assert not np.any(found.get(f"d/{name}", 0))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("copies", "outputs"), [(1, 5), (3, 256)])
def test_the_int8_kernel_rounds_no_activation(transposed, copies, outputs):
    x = normal(3 * copies, 64) * np.float32([[1], [0], [1e-8]] * copies)
    x[0, 0] = 3000  # As a few features of real models are.
    values = np.random.default_rng(0).integers(-127, 128, (64, outputs)).astype(np.int8)
    values[0] = 0
    found = int8_product(
        x, jnp.asarray(values.T if transposed else values), transposed=transposed, platform="cpu"
    )
    expected = np.float64(x) @ values
    assert np.all(np.abs(found - expected) <= 2e-5 * np.abs(expected).max(1, keepdims=True))
