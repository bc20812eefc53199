"""Tensor2Tensor's space of cells."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mtf_lib import Context, parts
from mtf_lib.compat.tensorflow import mtf
from mtf_lib.decoding.beam_search import BeamSearch
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.jobs.sampling.text import Sampler
from mtf_lib.layers.cells import LAYERS
from tests import formulas
from tests.commands import metrics
from tests.exchange.runs import succeed
from tests.families.checks import MESH, Endless, check_against, shake
from tests.families.test_layers import EXAMPLES, INPUTS
from tests.formulas import log_softmax, norm, softmax, under
from tests.media import tiny
from tests.meshes import DEFAULT_LAYOUT, Letters, make_runner, tiny_model

Branch, Block = parts.CellBranch, parts.CellBlock
ATTENTION = parts.SelfAttention(2, 4)
TRANSFORMER = parts.Cell(
    [
        Block(Branch("attention", 0, normalized=True), Branch("identity", 0)),
        Block(Branch("dense", 1, normalized=True, width=4, activation="relu")),
        Block(Branch("dense", 2), Branch("identity", 1)),
    ],
    attention=ATTENTION,
)
MIXED = parts.Cell(
    [
        Block(Branch("dilated_3", width=0.5), Branch("depthwise_3"), "multiply"),
        Block(Branch("lightweight_3", 1), Branch("attention_4", 0), "join"),
        Block(Branch("separable_3", 1, width=0.5), Branch("gated_linear_unit", 0)),
    ],
    attention=ATTENTION,
)
CAUSAL = SimpleNamespace(both_ways=False, seen_by_all=0)


def transformer(x, w):
    first, second, third = (under(w, f"block_{n}/left/") for n in (1, 2, 3))
    x = x + formulas.self_attention(norm(x, under(first, "norm/")), first, ATTENTION, CAUSAL)
    hidden = norm(x, under(second, "norm/")) @ second["kernel"][0] + second["kernel_bias"]
    return x + np.maximum(hidden, 0) @ third["kernel"][0] + third["kernel_bias"]


def mixed(x, w):
    def near(y, dilation=1):
        return np.stack([np.pad(y, [(n * dilation, 0), (0, 0)])[: len(y)] for n in range(3)], 1)

    def widened(y, size, filler=0):
        return np.pad(y, [(0, 0), (0, size - y.shape[1])], constant_values=filler)

    dilated = np.tensordot(near(x, 2), w["block_1/left/kernel"]) + w["block_1/left/kernel_bias"]
    first = widened(dilated, 8, 1) * (near(x) * w["block_1/right/taps"]).sum(1)
    light = (near(first) * softmax(w["block_2/left/taps"].T).T.repeat(4, 1)).sum(1)
    heads = parts.SelfAttention(4, 2)
    second = np.hstack(
        [light, formulas.self_attention(x, under(w, "block_2/right/"), heads, CAUSAL)]
    )
    separable = SimpleNamespace(window=3, separable=True, activation=None)
    third = widened(formulas.convolution(first, under(w, "block_3/left/"), separable, CAUSAL), 8)
    third = third + formulas.gated_linear_unit(x, under(w, "block_3/right/"), None, None)
    return (second + widened(third, 16)) @ w["narrowing"]


@pytest.mark.parametrize(
    ("cell", "formula"), [(TRANSFORMER, transformer), (MIXED, mixed)], ids=["transformer", "mixed"]
)
def test_values_and_gradients_on_packed_rows(cell, formula):
    def total(x, segment, position):
        y = cell(x, Context.of_rows(segment, position, None)).value
        return mtf.reduce_sum(mtf.sin(y) * mtf.to_float(mtf.greater(segment, 0)))

    check_against(
        lambda w: sum(np.sin(formula(x, w)).sum() for x in EXAMPLES), total, INPUTS, DEFAULT_LAYOUT
    )


@pytest.mark.slow
def test_beam_search_with_a_cache_scores_as_the_formula_does():
    stack = parts.Stack(parts.Block([("cell", MIXED)], residual=parts.NoResidual()), 1)
    model = tiny_model(decoder=stack, vocab_size=Endless.size, d_model=8, learned_positions=False)
    runner = make_runner(MESH)
    sampler = Sampler(runner, model, Endless(), Generation(7, BeamSearch(2, 0.0)), 4)
    runner.initialize(list(sampler.variables.values()), seed=4)
    w = shake(runner, sampler.variables)
    prompts = ["abcde", "f"]
    for text, request in zip(prompts, sampler.decode(prompts, 0), strict=True):
        best = request.candidates()[0]
        x = w["embedding"][[0, *Letters().encode(text), *best.ids[:-1]]]
        x = norm(mixed(x, under(w, "decoder/block_0/cell/")), under(w, "decoder/final_norm/"))
        log_p = log_softmax(formulas.output_logits(model, w, x[len(text) :]))
        assert best.score == pytest.approx(log_p[range(7), best.ids].sum(), rel=1e-3)


@pytest.mark.slow
def test_a_search_of_cells_ends_in_a_gin_file_that_trains_alike(tmp_path):
    pytest.importorskip("optuna")
    data = tmp_path / "pairs.tsv"
    data.write_text("no\tnie\nyes\ttak\n" * 3)
    flags = f"--data={data}", f"--eval_data={data}", "--steps=2"
    _, *job = tiny.arguments("nas_seq2_seq", tmp_path / "sweep", *flags)
    succeed("sweep", *job, "--vary=cells", "--trials=2")
    trials = sorted((tmp_path / "sweep").glob("trial-*/metrics.jsonl"))
    losses = [metrics(Path(x).parent, "eval_loss")[-1]["eval_loss"] for x in trials]
    assert len(set(losses)) == len(losses) == 2
    best = tmp_path / "sweep/best.gin"
    assert len({x for x in LAYERS if f"'{x}'" in best.read_text()}) > 5
    again = tiny.train("nas_seq2_seq", tmp_path / "again", *flags, f"--gin_file={best}")
    assert metrics(again, "eval_loss")[-1]["eval_loss"] == pytest.approx(min(losses), rel=1e-5)
    succeed("sample", f"--model_dir={again}", "--prompt=no", "--mesh=model:2")
