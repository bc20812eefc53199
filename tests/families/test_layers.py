"""The layers that the families share, split over a mesh, against their formulas."""

import collections
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import mtf_lib
from mtf_lib import UserError, mtf, parts
from mtf_lib.core.layout import DEFAULT_LAYOUT, Placement
from mtf_lib.decoding.beam_search import BeamSearch
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.jobs.sampling.text import Sampler
from mtf_lib.jobs.training.step import training_step
from mtf_lib.layers.context import Context
from mtf_lib.models.recurrent.neural_stack import operate
from mtf_lib.runners.choice import default_runner
from tests import formulas
from tests.commands import slow, slow_except
from tests.families import oracles
from tests.families.checks import MESH, Endless, check_against, shake
from tests.formulas import norm, sigmoid, softmax, under
from tests.meshes import (
    ROWS,
    SEGMENT,
    Letters,
    check_splits,
    compute,
    make_runner,
    normal,
    on_rows,
    tiny_model,
)

X = normal(4, 8, 8)
INPUTS = {"x": ("batch length d_model", X), **ROWS}
EXAMPLES = [
    np.float64(x[row == n]) for x, row in zip(X, SEGMENT, strict=True) for n in set(row) - {0}
]
VECTORS = parts.RelativeVectors(2)
DENSE = "dense", parts.FeedForward(8)
ATTENTION = "attention", parts.SelfAttention(2, 4)
LONG_ROWS = "length:2,model:2", f"{DEFAULT_LAYOUT},length:length,slot_width:model"


def attention(x, w, layer, around):
    """One query and one head at a time."""
    q, k, v = (np.tensordot(x, w[name], 1) for name in ("query", "key", "value"))
    y, places = np.zeros_like(q), np.arange(len(x))
    for i, head in np.ndindex(q.shape[:2]):
        keys, values, visible = k[:, head], v[:, head], (places <= i) | around.both_ways
        if layer.relative_vectors:
            limit = layer.relative_vectors.max_distance
            rows = np.clip(places - i, -limit, limit) + limit
            keys, values = keys + w["relative_keys"][rows], values + w["relative_values"][rows]
        if hasattr(layer, "chunk_size"):
            visible &= places >= i // layer.chunk_size * layer.chunk_size - layer.memory_size
        keys, values = oracles.areas(keys, values, layer.area_width, visible)
        y[i, head] = softmax(keys @ q[i, head]) @ values
    return np.tensordot(y, w["output"])


def neural_memory(x, w, layer, around):
    def unit(y):
        return y / np.sqrt((y**2).sum(-1, keepdims=True) + 1e-6)

    memory, reads = w["slots"], []
    for start in range(0, len(x), layer.chunk_size):
        chunk = x[start : start + layer.chunk_size]
        address = softmax(layer.sharpness * unit(oracles.dense(chunk, w, "query")) @ unit(memory).T)
        reads.append(address @ memory)
        erase = sigmoid(oracles.dense(chunk, w, "erase"))
        candidate = oracles.relu(oracles.dense(chunk, w, "candidate"))
        each = (1 - erase * address)[..., None] * memory + address[..., None] * candidate[:, None]
        memory = each.mean(0)
    return np.concatenate(reads) @ w["output"]


def reversible(x, w, stack, around):
    older = newer = x
    for number, block in enumerate(stack.layers):
        for entry in block.sublayers:
            alone = replace(block, sublayers=[entry])
            term = (
                formulas.through_block(newer, alone, under(w, f"block_{number}/"), around) - newer
            )
            older, newer = newer, older + term
    return norm((older + newer) / 2, under(w, "final_norm/"))


def universal(x, w, stack, around):
    gate, halting, width = under(w, "gate/"), under(w, "halting/"), x.shape[1]

    def waves(place):
        angles = place * 10_000 ** (-np.arange(0, width, 2) / width)
        return np.stack([np.sin(angles), np.cos(angles)], -1).reshape(-1, width)

    def dense(name, a, b):
        return oracles.dense(np.hstack([a, b]), gate, name)

    inputs, results, cell, total, result = x, [x], 0, np.zeros((len(x), 1)), 0
    for step in range(stack.num_layers):
        y = x + waves(np.arange(len(x))[:, None]) + waves(step)
        y = formulas.through_block(y, stack.block, under(w, "block_0/"), around)
        results.append(y)
        t = norm(y, under(gate, "norm/")) if stack.gate else y
        if stack.gate in ("highway", "skip"):
            share = sigmoid(dense("transform", norm(x, under(gate, "state_norm/")), t) - 1)
            y = share * y + (1 - share) * (x if stack.gate == "highway" else inputs)
        elif stack.gate == "gru":
            u, r = (sigmoid(dense(name, t, x) + 1) for name in ("update", "reset"))
            y = (1 - u) * t + u * np.tanh(dense("candidate", t, r * x))
        elif stack.gate == "lstm":
            i, j, f, o = dense("gates", t, x).swapaxes(0, 1)
            cell = sigmoid(f + 1) * cell + sigmoid(i) * np.tanh(j)
            y = sigmoid(o) * np.tanh(cell)
        elif stack.gate == "depth":
            so_far = np.stack(results, 1)
            scores = norm(so_far, under(gate, "norm/")) @ gate["scores"] + gate["bias"][: step + 2]
            y = (softmax(scores)[..., None] * so_far).sum(1)
        x = np.where(total < stack.threshold, y, x)
        if not stack.halting:
            result = x
            continue
        p = 0.5
        if stack.halting_kind != "random":
            p = sigmoid(norm(x, under(halting, "norm/")) @ halting["vector"] + halting["bias"])
            p = p.mean() if stack.halting_kind == "global" else p[:, None]
        p = np.where((total + p < stack.threshold) & (step < stack.num_layers - 1), p, 1 - total)
        total, result = total + p, p * x + (1 - p) * result
    return norm(result, under(w, "final_norm/"))


UNIVERSAL = parts.UniversalStack(parts.Block([DENSE]), 3)
MEMORY = parts.MemoryAttention(2, 4, chunk_size=2, memory_size=1)
LAYERS = {
    "relative vectors": (parts.SelfAttention(2, 4, relative_vectors=VECTORS), attention),
    "areas": (parts.SelfAttention(2, 4, area_width=3), attention),
    "memory": (replace(MEMORY, relative_vectors=VECTORS), attention),
    "no memory": (replace(MEMORY, chunk_size=5, memory_size=0), attention),
    "neural memory": (parts.NeuralMemory(3, 4, chunk_size=3), neural_memory),
    "reversible": (parts.ReversibleStack(parts.Block([ATTENTION, DENSE]), 2), reversible),
    "highway": (replace(UNIVERSAL, gate="highway", halting_kind="basic"), universal),
    "skip": (replace(UNIVERSAL, gate="skip", halting_kind="random"), universal),
    **{x: (replace(UNIVERSAL, gate=x, halting=False), universal) for x in ("gru", "lstm", "depth")},
    "global": (replace(UNIVERSAL, halting_kind="global"), universal),
}
CAUSAL = [name for name in LAYERS if name != "global"]


@pytest.mark.parametrize(
    ("name", "causal"),
    [
        *[(x, True) for x in CAUSAL[:7] if x != "no memory"],
        *[slow(x, True) for x in ("no memory", *CAUSAL[7:])],
        *[slow(x, False) for x in ("relative vectors", "areas", "global")],
    ],
)
def test_values_and_gradients_on_packed_rows(name, causal):
    layer, formula = LAYERS[name]
    around = SimpleNamespace(both_ways=not causal, seen_by_all=0)

    def total(x, segment, position):
        # Only in training does a reversible stack rebuild its inputs.
        random = x.graph.random if name == "reversible" else None
        y = layer(x, Context.of_rows(segment, position, random, causal=causal)).value
        return mtf.reduce_sum(mtf.sin(y) * mtf.to_float(mtf.greater(segment, 0)))

    def expected(weights):
        return sum(np.sin(formula(x, weights, layer, around)).sum() for x in EXAMPLES)

    check_against(expected, total, INPUTS, f"{DEFAULT_LAYOUT},slot_width:model")


@pytest.mark.parametrize("name", slow_except(CAUSAL, "memory"))
def test_split_rows_change_nothing_in_training(name):
    layer, _ = LAYERS[name]
    if isinstance(layer, parts.Stack):
        layer = replace(layer, block=replace(layer.block, dropout_rate=0.2))
    elif hasattr(layer, "dropout_rate"):
        layer = replace(layer, dropout_rate=0.2)
    assert check_splits(on_rows(layer), INPUTS, LONG_ROWS)["d/x"].any()


@pytest.mark.slow
@pytest.mark.parametrize("name", CAUSAL)
def test_beam_search_with_a_cache_scores_as_the_formula_does(name):
    layer, formula = LAYERS[name]
    is_stack = isinstance(layer, parts.Stack)
    stack = layer if is_stack else parts.Stack(parts.Block([("own", layer)]), 1)
    model = tiny_model(decoder=stack, vocab_size=Endless.size, d_model=8, learned_positions=False)
    runner = make_runner(MESH)
    sampler = Sampler(runner, model, Endless(), Generation(7, BeamSearch(2, 3.0)), 4)
    runner.initialize(list(sampler.variables.values()), seed=4)
    weights = shake(runner, sampler.variables)
    w, around = under(weights, "decoder/"), SimpleNamespace(both_ways=False, seen_by_all=0)
    prompts = ["abcde", "f", "dead"]
    for text, request in zip(prompts, sampler.decode(prompts, 0), strict=True):
        best = request.candidates()[0]
        x = weights["embedding"][[0, *Letters().encode(text), *best.ids[:-1]]]
        if is_stack:
            x = formula(x, w, layer, around)
        else:
            own = under(w, "block_0/own/")
            x = x + formula(norm(x, under(own, "norm/")), own, layer, around)
            x = norm(x, under(w, "final_norm/"))
        log_p = formulas.log_softmax(formulas.output_logits(model, weights, x[len(text) :]))
        expected = log_p[range(len(best.ids)), best.ids].sum() / ((5 + len(best.ids)) / 6) ** 3
        assert len(best.ids) == 7 and best.score == pytest.approx(expected, rel=1e-3)


def test_chunks_with_a_full_memory_are_one_long_pass_but_pass_no_gradient_back():
    def both(x, segment, position):
        context = Context.of_rows(segment, position, x.graph.random)
        chunked = replace(MEMORY, memory_size=8)(x, context).value
        whole = ATTENTION[1](x, context).value
        last = mtf.to_float(mtf.equal(position, 7))
        slopes = [mtf.gradients([mtf.reduce_sum(y * last)], [x])[0] for y in (chunked, whole)]
        return {"chunked": chunked, "whole": whole, "d_chunked": slopes[0], "d_whole": slopes[1]}

    found = compute(both, INPUTS)
    np.testing.assert_allclose(
        found["chunked"][SEGMENT > 0], found["whole"][SEGMENT > 0], atol=1e-5
    )
    np.testing.assert_allclose(found["d_chunked"][1, 6:], found["d_whole"][1, 6:], atol=1e-5)
    assert found["d_whole"][1, :6].all() and not found["d_chunked"][1, :6].any()


@pytest.mark.slow
@pytest.mark.skipif(default_runner() != "xla", reason="only XLA's compiler gives the figures")
def test_reversible_blocks_need_no_more_memory_when_they_are_deeper():
    def megabytes(kind, layers, **settings):
        block = parts.Block([ATTENTION, ("dense", parts.FeedForward(64))], dropout_rate=0.1)
        model = tiny_model(decoder=kind(block, layers, **settings), max_length=64, d_model=32)
        step = training_step(model, parts.Update(), Placement(), 128, 64)
        return make_runner().compile(step).compiled.memory_analysis().temp_size_in_bytes / 1e6

    reversible = [megabytes(parts.ReversibleStack, n) for n in (2, 12)]
    recomputed = [megabytes(parts.Stack, n, recompute=True) for n in (2, 12)]
    print(reversible, recomputed)
    one_input = 128 * 64 * 32 * 4 / 1e6
    assert recomputed[1] - recomputed[0] > 9 * one_input
    assert reversible[1] - reversible[0] < 2 * one_input


@pytest.mark.parametrize("kind", slow_except(["stack", "queue", "deque"], "deque"))
def test_a_memory_with_whole_strengths_is_a_deque(kind):
    ends = 2 if kind == "deque" else 1
    controls = np.float32(np.random.default_rng(0).random((12, ends, 3)) < [0.4, 0.7, 1])
    controls[..., 2] = 1 + np.arange(12 * ends).reshape(12, ends)

    def reads(controls):
        def step(state, entry):
            each = [tuple(mtf.unstack(x, x.shape[0])) for x in mtf.unstack(entry, entry.shape[0])]
            strengths, values, read = operate(*state, each, kind == "queue")
            return (strengths, values), read

        empty = (mtf.zeros(controls.mesh, [mtf.Dimension("_slots", 12)]),) * ends
        return mtf_lib.scan(step, (empty, empty), controls, "time")[1]

    memory, expected = collections.deque(), []
    for of_ends in controls:
        pops = [memory.popleft] if kind == "queue" else [memory.pop, memory.popleft]
        for (pop, _, _), take in zip(of_ends, pops, strict=False):
            if pop and memory:
                take()
        for (_, push, value), put in zip(of_ends, [memory.append, memory.appendleft], strict=False):
            if push:
                put(value)
        places = [0] if kind == "queue" else [-1, 0][:ends]
        expected.append([memory[place] if memory else 0 for place in places])
    found = mtf_lib.run(reads, {"controls": ("time ends parts", controls)}, "batch:1")
    assert np.transpose(found).tolist() == expected


def test_settings_that_would_read_later_tokens_or_lose_neighbours_are_refused():
    with pytest.raises(UserError, match="only for an encoder"):
        compute(on_rows(LAYERS["global"][0]), INPUTS)
    with pytest.raises(UserError, match="Areas need SelfAttention"):
        parts.LocalAttention(2, 4, area_width=2)
    with pytest.raises(UserError, match="PreNorm"):
        parts.ReversibleStack(parts.Block([DENSE], residual=parts.PostNorm()), 1)


def test_a_conv_unit_reads_padding_as_zeros():
    x = normal(4, 8, 4)
    unit = mtf_lib.ConvUnit(4, 3, dilation=2, separable_groups=2)
    segment = np.int32(np.arange(8) < [[8], [5], [1], [3]])

    def total(x, segment):
        forward = mtf_lib.Pass.over(segment)
        return mtf.reduce_sum(mtf.sin(forward.masked(forward.apply("unit", unit, x))))

    def formula(w):
        rows = (row[: real.sum()] for row, real in zip(np.float64(x), segment, strict=True))
        return sum(np.sin(oracles.conv_unit(row, under(w, "unit/"), 2)).sum() for row in rows)

    inputs = {"x": ("batch length channels", x), "segment": ("batch length", segment)}
    check_against(formula, total, inputs, "length:batch,channels:model")


def test_areas_of_an_image_are_its_visible_rectangles():
    logits, visible = normal(2, 12), np.arange(12) < np.array([[12], [7]])

    def weights(logits, visible):
        return mtf_lib.attention_weights(
            logits, mtf.greater(visible, 0), 2, area_height=2, row_length=4
        )

    inputs = {"logits": ("batch,_items", logits), "visible": ("batch,_items", np.int32(visible))}
    found = check_splits(weights, inputs, ("batch:2", "batch:batch"))["y"]
    areas = [
        np.pad(np.ones((h, w)), [(top, 3 - h - top), (left, 4 - w - left)]).ravel()
        for h, w in [(1, 1), (1, 2), (2, 1), (2, 2)]
        for top, left in np.ndindex(4 - h, 5 - w)
    ]
    for row, is_seen, result in zip(logits, visible, found, strict=True):
        seen = np.array([area for area in areas if is_seen[area > 0].all()])
        np.testing.assert_allclose(result, softmax(seen @ row / seen.sum(1)) @ seen, atol=1e-6)
