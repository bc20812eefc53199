"""The Universal and the Evolved Transformer, against the formulas."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from mtf_lib.core.layout import DEFAULT_LAYOUT
from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.steps import choose_strategy
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.layers.attention.full import CrossAttention, SelfAttention
from mtf_lib.layers.context import Context
from mtf_lib.layers.evolved import BranchedConvolutions, ConvolutionBranch, GatedLinearUnit
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.layers.stack import Block, Stack
from mtf_lib.layers.universal import UniversalStack
from tests import commands, formulas
from tests.commands import slow, slow_except
from tests.meshes import (
    ROWS,
    SEGMENT,
    Letters,
    check_splits,
    compute,
    make_sampler,
    normal,
    on_rows,
    tiny_model,
    tiny_t5,
)
from tests.models.test_pair_models import PAIRS, SIZES, check_loss_and_gradients

ATTENTION, CROSS = ("attention", SelfAttention(2, 4)), ("cross", CrossAttention(2, 4))
CONVOLUTIONS = BranchedConvolutions(
    ConvolutionBranch(3, 2, activation="relu"),
    ConvolutionBranch(2, 0.5, separable=True),
    ConvolutionBranch(4, 0.5, separable=True),
)
UNIVERSAL = UniversalStack(Block([ATTENTION, ("dense", FeedForward(8))]), 4)
EVOLVED = Block([("gate", GatedLinearUnit()), ("convolutions", CONVOLUTIONS)])
BOTH = "both", [ATTENTION[1], CROSS[1]]
MODELS = {
    "universal": tiny_t5(
        encoder=replace(UNIVERSAL, num_layers=2, halting=False),
        decoder=UniversalStack(Block([ATTENTION, CROSS]), 3),
        **SIZES,
    ),
    "evolved": tiny_t5(
        encoder=Stack(EVOLVED, 1), decoder=Stack(Block([BOTH, EVOLVED.sublayers[1]]), 1), **SIZES
    ),
    "universal alone": tiny_model(decoder=UNIVERSAL, **SIZES),
    "evolved alone": tiny_model(decoder=Stack(EVOLVED, 2), **SIZES),
    "a window of one": tiny_model(
        decoder=Stack(Block([("c", replace(CONVOLUTIONS, merge=ConvolutionBranch()))]), 1), **SIZES
    ),
}
INPUTS = {"x": ("batch length d_model", normal(4, 8, 16)), **ROWS}


@pytest.mark.parametrize("name", slow_except(MODELS, "universal alone"))
def test_the_loss_and_its_gradients(name):
    model, encode = MODELS[name], Letters().encode

    def nats(weights):
        return -sum(formulas.log_prob(model, weights, encode(a), encode(f"{b}.")) for a, b in PAIRS)

    check_loss_and_gradients(model, PAIRS, nats)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_decoding_with_a_cache_takes_the_likeliest_tokens(name):
    model = replace(MODELS[name], tie_output=False)
    # With random weights most texts end early, so it takes many prompts to get a long one.
    prompts = ["abcde", "f", "dead", "cabbed", *(a + b for a in "abcdef" for b in "abcdef")]
    sampler, weights = make_sampler(model, Generation(7, Sampling(0)))

    def greedy(prompt):
        inputs, new = Letters().encode(prompt), []
        while len(new) < 7 and 1 not in new:
            new.append(1 + formulas.target_logits(model, weights, inputs, new)[-1, 1:].argmax())
        return Letters().decode(new).rstrip(".")

    expected = list(map(greedy, prompts))
    assert list(sampler(prompts, 0)) == expected
    assert max(map(len, expected)) > 4


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_beam_search_is_the_same_on_any_mesh(name):
    generation = Generation(6, choose_strategy(beam_size=3))
    whole, split = (
        list(make_sampler(MODELS[name], generation, mesh)[0](["abc", "f", "dead"], 0))
        for mesh in ("", "batch:2,model:2")
    )
    assert whole == split


def test_tokens_halt_at_different_steps_and_pay_for_them():
    def report(x, segment, position):
        found = UNIVERSAL(x, Context.of_rows(segment, position, x.graph.random)).report
        return {**found.losses, **found.metrics}

    found = compute(report, INPUTS, "batch:2,model:2")
    around = SimpleNamespace(weights=formulas.under(found, ""), seen_by_all=0, both_ways=False)
    examples = (
        x[segments == n]
        for x, segments in zip(INPUTS["x"][1], SEGMENT, strict=True)
        for n in range(1, segments.max() + 1)
    )
    halts = np.array([y for x in examples for y in formulas.universal(x, UNIVERSAL, around)[1]])
    assert len(set(halts[:, 0])) > 1
    assert found["steps"] == pytest.approx(halts[:, 0].mean())
    assert found["ponder_loss"] == pytest.approx(0.01 * halts.sum(1).mean(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "stack",
    [
        slow(replace(UNIVERSAL, block=replace(UNIVERSAL.block, dropout_rate=0.2), recompute=True)),
        Stack(Block([("a", [GatedLinearUnit(), replace(CONVOLUTIONS, dropout_rate=0.2)])]), 1),
    ],
)
def test_a_layout_changes_nothing_with_dropout(stack):
    long_rows = "length:4,model:2", f"{DEFAULT_LAYOUT},length:length"
    assert check_splits(on_rows(stack), INPUTS, long_rows)["d/x"].any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["universal", "evolved"])
def test_the_shipped_files_learn_to_reverse(name, tmp_path):
    sizes = {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 2 if name == "universal" else 1}
    sizes |= {"batch_size": 16, "sequence_length": 64, "dropout_rate": 0, "warmup_steps": 1000}
    files = [f"--gin_file=models/{name}.gin", "--gin_file=problems/reverse.gin"]
    more = [f"--gin_param={k}={v}" for k, v in sizes.items()]
    commands.train(tmp_path, None, *files, *more, "--steps=1500", "--mesh=batch:1")
    assert commands.metrics(tmp_path, "eval_loss")[-1]["eval_loss"] < 0.5
