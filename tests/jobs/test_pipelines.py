"""Three steps of training in a pipeline, against one device with none."""

import functools
import logging
from dataclasses import replace

import numpy as np
import pytest

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import stacking
from mtf_lib.core.custom_gradient import custom_gradient
from mtf_lib.core.layout import DEFAULT_LAYOUT, Placement
from mtf_lib.core.pipeline import Timetable
from mtf_lib.core.scan import scan
from mtf_lib.core.variables import scoped_name
from mtf_lib.core.work import work_of
from mtf_lib.jobs.training.pipelines import report_pipelines
from mtf_lib.jobs.training.step import Update, training_step
from mtf_lib.layers.attention.full import CrossAttention, SelfAttention
from mtf_lib.layers.context import Output, Report
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.layers.stack import Stack
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.layer import MixtureOfExperts
from mtf_lib.moe.routers.noisy_top_k import NoisyTopK
from mtf_lib.moe.routers.switch import Switch
from mtf_lib.moe.routers.top_k import TopK
from mtf_lib.moe.routers.vq import VQ
from mtf_lib.system.errors import UserError
from tests.commands import losses, slow_except, train
from tests.commands import mtf as run_mtf
from tests.jobs.test_more_splits import DENSE, FULL, LOCAL, UPDATE, batches, block, experts
from tests.meshes import assert_same, make_runner, tiny_model, tiny_t5, train_steps


def centered_over_the_batch(x, context, state=()):
    return Output(x - mtf.reduce_mean(x, output_shape=[x.shape[-1]]))


def centered_in_a_scan(x, context, state=()):
    def step(total, token):
        return total, centered_over_the_batch(token, context).value

    return Output(scan(step, mtf.zeros(x.mesh, []), x, "length")[1])


def centered_when_flat(x, context, state=()):
    flat = mtf.reshape(x, f"tokens:{x.shape.size // 16},features:16")
    return Output(mtf.reshape(centered_over_the_batch(flat, context).value, x.shape))


def divided_before_the_sum(x, context, state=()):
    loss = mtf.reduce_sum(mtf.square(x) / x.shape.size)
    return Output(x, report=Report(losses={scoped_name("size"): loss}))


def with_a_normalized_gradient(x, context, state=()):
    normalize = custom_gradient(lambda x: (x, lambda dy: dy / mtf.reduce_sum(mtf.abs(dy))))
    return Output(normalize(x))


def with_a_noisy_gradient(x, context, state=()):
    noisy = custom_gradient(lambda x: (x, lambda dy: dy * mtf.random_uniform(dy.mesh, dy.shape)))
    return Output(noisy(x))


def conditioned(x, context, state=()):
    return Output(x * mtf.to_float(x.graph.inputs["targets"]))


OWN_LAYERS = {
    "scan": centered_in_a_scan,
    "flat": centered_when_flat,
    "divided": divided_before_the_sum,
    "normalized gradient": with_a_normalized_gradient,
    "noisy gradient": with_a_noisy_gradient,
    "conditioned": conditioned,
}


def model_of(family, **ways):
    if family == "t5":
        cross = CrossAttention(2, 4, dropout_rate=0.1)
        encoder = Stack(block(a=FULL, f=DENSE), 2, **ways)
        return tiny_t5(encoder=encoder, decoder=Stack(block(a=FULL, c=cross), 4, **ways))
    if family == "uneven":
        cycle = [block(a=LOCAL), block(f=DENSE)]
        return tiny_model(decoder=Stack(cycle, 6, first_blocks=block(a=FULL), **ways))
    if family in OWN_LAYERS:
        return tiny_model(decoder=Stack(block(f=DENSE, own=OWN_LAYERS[family]), 2, **ways))
    in_pairs_of_rows = MixtureOfExperts(4, Experts(8), Switch(), group_size=16)
    sublayers = {
        "dense": {"a": FULL, "f": DENSE},
        "experts": {"a": FULL, "f": experts(router=Switch(z_loss=0.01))},
        "dropless": {"f": experts(router=TopK(bias_rate=0.1), capacity_factor=None)},
        "noisy": {"f": experts(router=NoisyTopK())},
        "vq": {"f": experts(router=VQ())},
        "groups": {"f": in_pairs_of_rows},
        "batch norm": {"f": DENSE, "n": centered_over_the_batch},
    }[family]
    return tiny_model(decoder=Stack(block(**sublayers), 4, **ways))


def placement_of(mesh, more=""):
    return Placement.parse(mesh, f"{DEFAULT_LAYOUT},layers:stage,{more}")


@functools.cache
def trained(family, mesh="", more="", microbatches=1, **ways):
    runner = make_runner(mesh, str(placement_of(mesh, more).layout))
    model, update = model_of(family, **ways), replace(UPDATE, microbatches=microbatches)
    step = training_step(model, update, runner.placement, 8, 8)
    return train_steps(runner, step, list(batches(model)))


CASES = {
    "dense: GPipe": {"mesh": "stage:4"},
    "dense: circular": {"mesh": "stage:2,batch:2", "stage_rounds": 2},
    "dense: circular, with no queue": {
        "mesh": "stage:2",
        "stage_rounds": 2,
        "stage_microbatches": 2,
    },
    "dense: one microbatch": {"mesh": "stage:2", "stage_rounds": 2, "stage_microbatches": 1},
    "dense: stored": {"mesh": "stage:2,batch:2", "more": "stored.d_model:batch"},
    "dense: heads": {"mesh": "stage:2,batch:2,model:2"},
    "dense: recomputed": {"mesh": "stage:2", "recompute": True},
    "dense: length": {"mesh": "stage:2,time:2", "more": "length:time"},
    "dense: accumulated": {"mesh": "stage:2,batch:2", "microbatches": 2},
    "experts: heads": {"mesh": "stage:2,batch:2,model:2"},
    "experts: all": {
        "mesh": "stage:2,batch:2,model:2",
        "more": "stored.d_model:batch",
        "recompute": True,
        "stage_rounds": 2,
        "microbatches": 2,
    },
    "dropless: split": {"mesh": "stage:2,batch:2", "stage_microbatches": 2},
    "noisy: whole": {"mesh": "stage:2"},
    "vq: circular": {"mesh": "stage:2", "stage_rounds": 2},
    "groups: split": {"mesh": "stage:2,batch:2"},
    "batch norm: split": {"mesh": "stage:2,batch:2"},
    "t5: heads": {"mesh": "stage:2,batch:2,model:2", "recompute": True},
    "uneven: whole": {"mesh": "stage:2"},
    "noisy gradient: whole": {"mesh": "stage:2"},
    "conditioned: whole": {"mesh": "stage:2"},
}


@pytest.mark.parametrize("case", slow_except(CASES, "dense: circular"))
def test_it_trains_as_one_device_does(case):
    family, _ = case.split(": ")
    assert_same(trained(family, **CASES[case]), trained(family), 1e-4)


@pytest.mark.parametrize(
    ("family", "microbatches", "warning"),
    [
        ("dense", 8, None),
        ("groups", 4, "experts route 2 rows as one group"),
        ("batch norm", 1, "statistics of the whole batch. That costs speed"),
        ("scan", 1, "statistics of the whole batch"),
        ("flat", 1, "statistics of the whole batch"),
        ("divided", 1, "the size of the batch"),
        ("normalized gradient", 1, "a layer's gradient"),
        ("noisy gradient", 8, None),
        ("conditioned", 1, "neither its input"),
        *((family, 8, None) for family in ("experts", "dropless", "noisy", "vq")),
        ("uneven", 8, "2 layer(s) of 'decoder' lie outside"),
    ],
)
def test_the_microbatches_are_the_most_that_change_nothing(family, microbatches, warning, caplog):
    step = training_step(model_of(family), Update(), placement_of("stage:2"), 8, 8)
    assert step.graph.pipelines[0].timetable.microbatches == microbatches
    logger = logging.getLogger("mtf_lib")
    logger.addHandler(caplog.handler)
    report_pipelines(step)
    logger.removeHandler(caplog.handler)
    warnings = {x.getMessage() for x in caplog.records if x.levelno == logging.WARNING}
    assert [warning in text for text in warnings] == ([True] if warning else [])


def test_a_ring_and_split_experts_leave_the_microbatches_alone():
    for family, mesh in ("dense", "stage:2,time:2"), ("dropless", "stage:2,batch:2"):
        placement = placement_of(mesh, "length:time" * ("time" in mesh))
        step = training_step(model_of(family), Update(), placement, 16, 8)
        assert step.graph.pipelines[0].timetable.microbatches == 8


def wide_model(layers=8, **ways):
    blocks = block(a=SelfAttention(4, 16), f=FeedForward(256))
    return tiny_model(decoder=Stack(blocks, layers, **ways), d_model=64)


@pytest.mark.parametrize(("rounds", "microbatches"), [(1, 4), (1, 16), (2, 8)])
def test_the_counted_idle_share_is_the_formulas(rounds, microbatches):
    def flops_in_loops(work, inside=False):
        return sum(
            x.iterations * flops_in_loops(x.body, True) if x.body else x.flops * inside
            for x in work.instructions
        )

    def work(mesh, **ways):
        return work_of(training_step(wide_model(**ways), Update(), placement_of(mesh), 16, 8))

    whole = work("", loop=True)
    staged = work("stage:4", stage_rounds=rounds, stage_microbatches=microbatches)
    idle = 1 - flops_in_loops(whole) / (4 * flops_in_loops(staged))
    assert idle == pytest.approx(3 / (rounds * microbatches + 3))
    assert idle == pytest.approx(Timetable(4, rounds, microbatches).idle_share)
    assert staged.model_flops == whole.model_flops


@pytest.mark.slow
def test_four_stages_hold_a_quarter_of_the_blocks_state_each():
    pytest.importorskip("jax", minversion="0.6.2")
    from mtf_lib.optim.adamw import AdamW
    from mtf_lib.runners.xla import inspection, lowering

    def held(mesh, layers):
        step = training_step(wide_model(layers), Update(AdamW()), placement_of(mesh), 4, 8)
        return inspection.inspect(lowering.lower(step), ()).arguments

    of_four_more_layers = held("", 8) - held("", 4)
    assert held("stage:4", 8) - held("stage:4", 4) == pytest.approx(of_four_more_layers / 4, 0.01)


def test_a_circular_stack_lists_each_stages_layers_together():
    name = f"block_{stacking.staged_span(range(1, 9), stages=2, rounds=2)}"
    assert stacking.members(name) == [f"block_{n}" for n in (1, 2, 5, 6, 3, 4, 7, 8)]


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        (placement_of("stage:8"), "8 stages needs at least 8 layers.*has 4"),
        (Placement.parse("stage:2", "layers:stage,batch:stage"), "both 'layers' and 'batch'"),
    ],
)
def test_what_cannot_be_staged_is_refused_by_name(placement, message):
    with pytest.raises(UserError, match=message):
        training_step(model_of("dense"), Update(), placement, 8, 8)


@pytest.mark.slow
def test_a_run_resumes_with_other_stages_and_is_used_with_any(tmp_path, text_file):
    deep = "--gin_param=num_layers=4", "--holdout=0.1"
    whole = train(tmp_path / "whole", text_file, *deep, "--mesh=batch:1", "--steps=9")
    run = tmp_path / "staged"
    train(run, text_file, *deep, "--mesh=stage:4", "--steps=3")
    circular = "--gin_file=layouts/pipeline.gin", "--gin_param=Stack.stage_rounds=2"
    train(run, text_file, *deep, "--mesh=stage:2,batch:2", *circular, "--steps=6")
    train(run, text_file, *deep, "--mesh=batch:2", "--steps=9")
    np.testing.assert_allclose(losses(run), losses(whole), rtol=1e-4)
    sample = "sample", "--prompt=1 and", "--max_new_tokens=4"
    staged = run_mtf(*sample, f"--model_dir={run}", "--mesh=stage:2")
    assert (staged.status, staged.out) == (
        0,
        run_mtf(*sample, f"--model_dir={whole}", "--mesh=batch:1").out,
    )
