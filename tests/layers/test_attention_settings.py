"""Norms of queries and keys, soft caps, biases and sizes of values, in each form of attention."""

from dataclasses import replace

import numpy as np
import pytest

from mtf_lib import UserError, parts
from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.fused_attention import FusedAttention
from mtf_lib.core.layout import Placement
from mtf_lib.decoding.beam_search import BeamSearch
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.layers.context import Context
from mtf_lib.layers.soft_cap import soft_cap
from mtf_lib.layers.tokens import Tokens, as_memory
from tests import formulas
from tests.layers import reference
from tests.layers.stacks import INPUTS, X, examples, on_packed_rows, run, variables
from tests.meshes import Letters, assert_same, build, compute, make_sampler, normal, tiny_t5

OPEN = {
    "qk_norm": parts.RMSNorm(),
    "soft_cap": 0.7,
    "use_bias": ["query", "key", "value"],
    "d_value": 6,
    "scale_logits": True,
}
FULL = parts.SelfAttention(4, 4, 2, relative=parts.RelativePositions(4, 6), **OPEN)
ROTARY = parts.SelfAttention(2, 4, 1, rotary=parts.Rotary(10), **OPEN | {"use_bias": ["output"]})
LOCAL = parts.LocalAttention(2, 4, radius=2, **OPEN | {"qk_norm": parts.LayerNorm()})
COMPRESSED = parts.CompressedAttention(2, 4, factor=2, **OPEN)
CROSS = parts.CrossAttention(2, 4, **OPEN | {"scale_logits": False})
RING = "time:2,model:2", "length:time,heads:model"
SPLIT_HEAD = "keys:2,values:2", "d_kv:keys,d_value:values"


def stack_of(*layers):
    return parts.Stack(parts.Block([(f"layer_{n}", x) for n, x in enumerate(layers)]), 1)


def test_packed_rows_follow_the_formula():
    stack = stack_of(FULL, ROTARY, LOCAL, COMPRESSED, CROSS)
    found, weights = run(on_packed_rows(stack), "batch:2,model:2")
    for example in examples():
        x = np.float64(X[example])
        expected = reference.through(x, stack.layers, weights, encoded=x**2)
        np.testing.assert_allclose(found["y"][example], expected, atol=5e-5)


@pytest.mark.parametrize(
    ("layers", "placement"),
    [([FULL, CROSS], RING), ([LOCAL, COMPRESSED], SPLIT_HEAD)],
)
def test_a_split_changes_no_value_or_gradient(layers, placement):
    stack = stack_of(*(replace(layer, dropout_rate=0.2) for layer in layers))
    fn = on_packed_rows(stack, training=True)
    whole, _ = run(fn, gradients=True)
    split, _ = run(fn, *placement, gradients=True)
    assert np.abs(whole["d/block_0/layer_0/key_norm/scale"]).max() > 0
    for name, expected in whole.items():
        np.testing.assert_allclose(split[name], expected, atol=5e-5, rtol=1e-4, err_msg=name)


def test_beam_search_with_a_cache_scores_as_the_whole_pass_does():
    leading = parts.Block([("both", [ROTARY, CROSS])], residual=parts.PostNorm())
    block = parts.Block([("local", LOCAL), ("pooled", COMPRESSED)], residual=parts.Sandwich())
    decoder = parts.Stack(block, 2, first_blocks=[leading])
    encoder = stack_of(parts.FeedForward(4))
    model = tiny_t5(encoder=encoder, decoder=decoder, vocab_size=8, d_model=8, tie_output=False)
    sampler, weights = make_sampler(model, Generation(6, BeamSearch(3, 2.0, n_best=3)))
    prompts, lengths = ["abcde", "f"], []
    for prompt, done in zip(prompts, sampler.decode(prompts, 0), strict=True):
        encoded = formulas.encode(model, weights, [*Letters().encode(prompt), 1])
        for candidate in done.candidates():
            ids = [*Letters().encode(candidate.text), 1][:6]
            x = np.float64(weights["embedding"][[0, *ids[:-1]]])
            x = reference.through(x, [leading, block], formulas.under(weights, "decoder/"), encoded)
            log_p = formulas.log_softmax(formulas.output_logits(model, weights, x))
            score = log_p[range(len(ids)), ids].sum() / ((5 + len(ids)) / 6) ** 2
            assert candidate.score == pytest.approx(score, rel=1e-4)
            lengths.append(len(ids))
    assert max(lengths) > 3


@pytest.mark.parametrize(
    "layer",
    [
        parts.BlockAttention(2, 4, size=2, **OPEN),
        parts.TileAttention(2, 4, size=(1, 1), **OPEN),
    ],
)
def test_attention_in_an_image_follows_the_formula(layer):
    def fn(x, segment, position):
        index = mtf.range(x.mesh, x.shape[1], tf.int32)
        tokens = Tokens(mtf.ones_like(index), index, index)
        grid = mtf.Dimension("rows", 2), mtf.Dimension("columns", 4)
        context = Context(tokens, tokens.mapped(as_memory, as_memory(index)), grid=grid)
        return layer(x, context).value

    found, weights = run(fn)
    index = np.arange(8)
    block = index // 2 if isinstance(layer, parts.BlockAttention) else index % 4
    visible = np.tril(abs(block[:, None] - block) <= 1)
    for x, y in zip(np.float64(X), found["y"], strict=True):
        np.testing.assert_allclose(y, reference.attention(x, x, weights, layer, visible), atol=5e-5)


@pytest.mark.parametrize(
    ("settings", "fuses"),
    [
        ({}, True),
        ({"qk_norm": parts.RMSNorm(), "use_bias": ["key"], "d_value": 4}, True),
        ({"soft_cap": 5}, True),
        ({"d_value": 2}, False),
        ({"extra_logit": True}, False),
        ({"dropout_rate": 0.1}, False),
        ({"relative": parts.RelativePositions()}, False),
    ],
)
def test_the_kernel_is_taken_only_for_what_it_can_do(settings, fuses):
    fn = on_packed_rows(stack_of(parts.SelfAttention(2, 4, **settings)), training=True)
    operations = build(fn, INPUTS, Placement()).graph.operations
    assert any(isinstance(x, FusedAttention) for x in operations) == fuses


@pytest.mark.parametrize(
    ("settings", "biases"),
    [
        ({"use_bias": True}, {"query", "key", "value", "output"}),
        ({"use_bias": ["query", "key", "value"]}, {"query", "key", "value"}),
        ({"use_bias": ("output",)}, {"output"}),
        ({"use_bias": []}, set()),
        ({"use_bias": ["key", "value"], "shared_kv": True}, {"key_value"}),
    ],
)
def test_only_the_listed_projections_have_a_bias(settings, biases):
    names = variables(stack_of(parts.SelfAttention(2, 4, **settings)))
    assert {x for x in names if "bias" in x} == {f"block_0/layer_0/{x}_bias" for x in biases}


def test_a_soft_cap_and_its_gradient():
    x = normal(4, 8) * 10

    def fn(x):
        y = soft_cap(x, 3)
        return {"y": y, "slope": mtf.gradients([y], [x], [mtf.ones_like(y)])[0]}

    expected = {"y": 3 * np.tanh(x / 3), "slope": np.cosh(x / 3) ** -2}
    assert_same(dict(compute(fn, {"x": ("batch vocab", x)}, "model:2")), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_bias": "query"}, "use_bias must be True or False, or a list from 'query', 'key',"),
        ({"use_bias": ["keys"]}, r"use_bias must be .*, not \['keys'\]"),
        ({"soft_cap": 0}, "soft_cap must be a number above 0"),
        ({"d_value": 0}, "d_value must be a whole number"),
        ({"qk_norm": parts.RMSNorm}, "qk_norm needs parentheses"),
        ({"qk_norm": True}, "qk_norm takes an object"),
        ({"shared_kv": True, "qk_norm": parts.RMSNorm()}, "shared_kv cannot go with qk_norm"),
        ({"shared_kv": True, "d_value": 2}, "shared_kv cannot go with a d_value"),
        ({"shared_kv": True, "use_bias": ["key"]}, "shared_kv cannot go with a use_bias"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(UserError, match=f"CrossAttention.{message}"):
        parts.CrossAttention(2, 4, **settings)
