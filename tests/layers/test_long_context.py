"""Windows in the fused kernel, scaled and partial rotary positions, and latent attention."""

import numpy as np
import pytest

import mtf_lib
from mtf_lib import parts
from mtf_lib.core.fused_attention import FusedAttention
from mtf_lib.core.layout import Placement
from mtf_lib.decoding.beam_search import BeamSearch
from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.rules import GenerationShape, TokenRules
from mtf_lib.decoding.steps import decoding_step
from tests import formulas
from tests.layers.stacks import X, examples, run
from tests.meshes import assert_same, build, check_splits, normal, on_rows, tiny_model

LATENT = parts.LatentAttention(
    num_heads=2, d_kv=3, d_rotary=2, d_value=4, d_latent=5, d_query_latent=6
)


def test_a_long_row_goes_through_the_kernel_in_pieces():
    layer = parts.LocalAttention(2, 4, 1, radius=3)
    segment = np.int32([[1] * 13 + [2] * 9 + [0] * 2, [1] * 24])
    inputs = {"x": ("batch length d_model", normal(2, 24, 8))}
    inputs |= {"segment": ("batch length", segment), "position": ("batch length", segment * 0)}
    fn = on_rows(layer)
    (kernel,) = [
        x for x in build(fn, inputs, Placement()).graph.operations if isinstance(x, FusedAttention)
    ]
    assert (kernel.rule.window, kernel.inputs[0].shape.to_integer_list[:2]) == (3, [4, 15])
    # With `length` split, it takes the halos instead.
    found = check_splits(fn, inputs, ("time:2", "length:time"))
    weights = formulas.under(found, "")
    x = np.float64(inputs["x"][1])
    offset = np.arange(24)[:, None] - np.arange(24)
    for row in range(2):
        visible = (segment[row][:, None] == segment[row]) & (offset >= 0) & (offset < 3)
        expected = formulas.attend(x[row], x[row], weights, layer, visible)
        np.testing.assert_allclose(found["y"][row], expected, atol=2e-5)


def turned(x, frequencies, amplitude=1.0):
    """Neighbouring features are a complex number, and those after the last pair stay."""
    width = 2 * len(frequencies)
    z = (x[:, 0:width:2] + 1j * x[:, 1:width:2]) * np.exp(1j * np.outer(range(len(x)), frequencies))
    pairs = np.stack([z.real, z.imag], -1).reshape(len(x), width)
    return np.concatenate([pairs * amplitude, x[:, width:]], 1)


@pytest.mark.parametrize(
    ("scaling", "slowdown", "amplitude"),
    [
        # Over 40 positions the four pairs turn 6.4, 2.0, 0.64 and 0.20 times.
        (parts.YaRN(4.0, 40, fast_turns=5.0, slow_turns=1.0), [1, 1.6, 4, 4], 1 + 0.1 * np.log(4)),
        (parts.LongRoPE([1, 2, 3, 4], [9] * 4, 4.0, 16), [1, 2, 3, 4], 1.5**0.5),
        (parts.LongRoPE([1] * 4, [9] * 4, 4.0, 16, use_long=True, magnitude=2.0), [9] * 4, 2),
    ],
)
def test_scaled_and_partial_rotary_positions_follow_the_formula(scaling, slowdown, amplitude):
    rotary = parts.Rotary(100.0, scaling=scaling, fraction=0.8, pair_neighbours=True)
    x = normal(6, 10)
    inputs = {"x": ("length d_kv", x), "position": ("length", np.arange(6, dtype=np.int32))}
    expected = turned(x, 100 ** -(np.arange(4) / 4) / slowdown, amplitude)
    np.testing.assert_allclose(mtf_lib.run(rotary, inputs, ""), expected, atol=1e-5)


def test_latent_attention_follows_the_formula_on_any_mesh():
    fn = on_rows(LATENT)
    found, weights = run(fn, gradients=True)
    assert_same(run(fn, "batch:2,model:2", gradients=True)[0], found)
    w = formulas.under(weights, "")
    for example in examples():
        x = np.float64(X[example])
        queries = formulas.norm(x @ w["query_latent"], formulas.under(w, "query_norm/"))
        latent, shared_key = np.split(x @ w["latent"], [5], 1)
        latent = formulas.norm(latent, formulas.under(w, "latent_norm/"))
        expected = 0
        for head in range(2):
            plain, rotary = np.split(queries @ w["query"][:, head], [3], 1)
            key, value = np.split(latent @ w["key_value"][:, head], [3], 1)
            logits = (
                plain @ key.T + formulas.rotate(rotary, 1e4) @ formulas.rotate(shared_key, 1e4).T
            )
            hidden = np.triu(np.full(logits.shape, -np.inf), 1)
            expected += formulas.softmax(logits / 5**0.5 + hidden) @ value @ w["output"][head]
        np.testing.assert_allclose(found["y"][example], expected, atol=5e-5)


@pytest.mark.parametrize(
    ("layer", "sizes"), [(LATENT, {(47, 7)}), (parts.LocalAttention(2, 4, radius=5), {(5, 4)})]
)
@pytest.mark.parametrize("strategy", [Sampling(0), BeamSearch(2)])
def test_the_cache_holds_only_latents_or_a_window(layer, sizes, strategy):
    model = tiny_model(layer, layers=1, max_length=64)
    rules = TokenRules(model.vocab_size, 0, (1,), ())
    step = decoding_step(model, Placement(), GenerationShape(2, 16, 32), strategy, rules)
    (loop,) = [x for x in step.graph.operations if isinstance(x, mtf_lib.mtf.WhileLoopOperation)]
    caches = [x for x in loop.outputs if "memory_length" in x.shape.dimension_names]
    assert {tuple(x.shape.to_integer_list[-2:]) for x in caches} == sizes


def test_norms_across_heads_clipping_and_parallel_branches_split():
    attention = parts.SelfAttention(
        4, 2, 2, qk_norm=parts.RMSNorm(), qk_norm_across_heads=True, clip_qkv=0.6
    )
    block = parts.Block([("both", [attention, parts.FeedForward(8)])], residual=parts.Parallel())
    fn = on_rows(block)
    found, weights = run(fn, gradients=True)
    assert_same(run(fn, "batch:2,model:2", gradients=True)[0], found)
    w = formulas.under(weights, "both/")
    for example in examples():
        x = np.float64(X[example])
        first, second = (formulas.norm(x, formulas.under(w, f"norm_{n}/")) for n in range(2))
        q, k, v = (
            first @ w[f"branch_0/{name}"].reshape(8, -1) for name in ("query", "key", "value")
        )
        q = formulas.norm(q, formulas.under(w, "branch_0/query_norm/"))
        k = formulas.norm(k, formulas.under(w, "branch_0/key_norm/"))
        q, k, v = (np.clip(y, -0.6, 0.6).reshape(len(x), -1, 2) for y in (q, k, v))
        hidden = np.triu(np.full((len(x), len(x)), -np.inf), 1)
        heads = [
            formulas.softmax(q[:, n] @ k[:, n // 2].T + hidden) @ v[:, n // 2] for n in range(4)
        ]
        attended = np.concatenate(heads, 1) @ w["branch_0/output"].reshape(8, 8)
        expected = x + attended + np.maximum(second @ w["branch_1/input"], 0) @ w["branch_1/output"]
        np.testing.assert_allclose(found["y"][example], expected, atol=5e-5)


def test_grouped_routing_follows_the_formula_on_any_mesh():
    router = parts.GroupedTopK(k=3, num_groups=4, best_groups=2, gate_scale=2.5)
    layer = parts.MixtureOfExperts(12, parts.Experts(4), router, capacity_factor=None)
    fn = on_rows(layer)
    found, weights = run(fn, gradients=True)
    assert_same(run(fn, "batch:2,model:2", gradients=True)[0], found)
    w = formulas.under(weights, "")
    for example in examples():
        for x, y in zip(np.float64(X[example]), found["y"][example], strict=True):
            scores = 1 / (1 + np.exp(-x @ w["router/scores"]))
            biased = scores + w["router/bias"]
            groups = np.argsort(-np.sort(biased.reshape(4, 3))[:, 1:].sum(1))[:2]
            chosen = [n for n in np.argsort(-biased) if n // 3 in groups][:3]
            outputs = [
                np.maximum(x @ w["experts/input"][n], 0) @ w["experts/output"][n] for n in chosen
            ]
            expected = 2.5 * scores[chosen] @ outputs / scores[chosen].sum()
            np.testing.assert_allclose(y, expected, atol=5e-5)
