"""Scan, convolution and custom gradients in one model, under the ways to save memory."""

import functools
from dataclasses import replace

import numpy as np
import pytest

import mtf_lib
from mtf_lib import mtf
from mtf_lib.cluster.hardware import Hardware
from mtf_lib.core.layout import Placement
from mtf_lib.jobs.training.step import training_step
from mtf_lib.layers.stack import Block, Stack
from mtf_lib.planning.estimate import estimate
from tests.commands import ROOT
from tests.jobs.test_more_splits import UPDATE, batches
from tests.manual.pages import snippets
from tests.meshes import assert_same, make_runner, tiny_model, train_steps


@mtf_lib.custom_gradient
def with_noisy_gradient(x, gate):
    y = mtf.tanh(x * gate)

    def gradient(dy):
        return mtf.gradients([y], [x, gate], [dy * mtf.random_uniform(x.mesh, dy.shape, 0.5, 1.5)])

    return y, gradient


def recurrent(x, context, state=()):
    d_model, hidden = x.shape[-1], mtf.Dimension("d_ff", 4)
    x = mtf_lib.convolution(x, "in", "length", hidden, 2, padding="causal")

    def step(h, v):
        before = mtf.rename_dimension(h, "d_ff", "before")
        w = mtf_lib.weight(v.mesh, "w", [before.shape[-1], hidden], mtf_lib.Normal(0.5))
        h = with_noisy_gradient(mtf.einsum([before, w], h.shape) + v, gate)
        return h, context.dropout(h, 0.25)

    first, gate = (mtf_lib.weight(x.mesh, k, [hidden], mtf_lib.Normal(1)) for k in ("h", "gate"))
    _, y = mtf_lib.scan(step, first, x, "length", segment=context.tokens.segment)
    return mtf_lib.Output(mtf_lib.convolution(y, "out", "length", d_model, 1))


def step_of(placement, microbatches=1, sublayer=recurrent, **ways):
    model = tiny_model(decoder=Stack(Block([("own", sublayer)]), 2, **ways))
    update = replace(UPDATE, microbatches=microbatches)
    return model, training_step(model, update, placement, 8, 8)


@functools.cache
def trained(mesh="", layout="", **ways):
    runner = make_runner(mesh, layout)
    model, step = step_of(runner.placement, **ways)
    assert estimate(step, Hardware.of_kind("cpu", 8)).flops > 0
    return train_steps(runner, step, list(batches(model)))


SPLIT = {"mesh": "a:2,b:2,c:2", "layout": "batch:a,d_ff:b,length:c,stored.d_ff:a"}
WAYS = {
    "all": SPLIT | {"loop": True, "recompute": True, "microbatches": 2},
    "all on one device": {"loop": True, "recompute": True, "microbatches": 2},
    "loop": {"loop": True},
    "recompute": {"recompute": True},
    "microbatches": {"microbatches": 2},
    "split": SPLIT,
    "split loop": SPLIT | {"loop": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_training_gives_the_same(way):
    expected = trained()
    assert all(np.any(x) for name, x in expected.items() if "own" in name and "changes" in name)
    assert_same(trained(**WAYS[way]), expected, tolerance=1e-3)


def test_a_captured_weight_is_named_inside_a_loop():
    def sublayer(x, context, state=()):
        w = mtf_lib.weight(x.mesh, "w", [], mtf_lib.Normal(1))
        return mtf_lib.Output(mtf_lib.custom_gradient(lambda x: (x * w, lambda dy: dy))(x))

    with pytest.raises(mtf_lib.UserError, match=r"would keep decoder/block_\*/own/w \(2\) from"):
        step_of(Placement(), sublayer=sublayer, loop=True)


@pytest.mark.slow
def test_the_manuals_examples_run():
    """The snippets hold their own assertions."""
    names = {"__name__": "__main__"}
    for snippet in snippets("python", [ROOT / "docs/guides/operations.md"]):
        exec(snippet, names)
