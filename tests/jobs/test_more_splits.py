"""Three steps of training under each way to save memory, against one device with none."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from mtf_lib.core.layout import DEFAULT_LAYOUT, Placement
from mtf_lib.jobs.training.step import Update, training_step
from mtf_lib.layers.attention.full import CrossAttention, SelfAttention
from mtf_lib.layers.attention.local import LocalAttention
from mtf_lib.layers.attention.relative import RelativePositions
from mtf_lib.layers.attention.rotary import Rotary
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.layers.stack import Block, Stack
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.layer import MixtureOfExperts
from mtf_lib.moe.routers.switch import Switch
from mtf_lib.moe.routers.top_k import TopK
from mtf_lib.optim.adafactor import Adafactor
from mtf_lib.optim.schedules import Schedule
from mtf_lib.system.errors import UserError
from tests.meshes import (
    POSITION,
    SEGMENT,
    assert_same,
    make_runner,
    tiny_model,
    tiny_t5,
    train_steps,
)

UPDATE = Update(Adafactor(min_factored_size=8), Schedule("constant", 0.05), clip_norm=1.0)
FULL = SelfAttention(2, 4, relative=RelativePositions(4, 6), dropout_rate=0.1)
LOCAL = LocalAttention(2, 4, radius=2, rotary=Rotary(100), dropout_rate=0.1)
DENSE = FeedForward(16, dropout_rate=0.1)


def block(**sublayers):
    return Block(list(sublayers.items()), dropout_rate=0.1)


def experts(**settings):
    return MixtureOfExperts(4, Experts(8, dropout_rate=0.1), group_size=8, **settings)


def model_of(family, loss_chunks=1, **ways):
    if family == "t5":
        cross = CrossAttention(2, 4, dropout_rate=0.1)
        encoder = Stack(block(a=FULL, f=DENSE), 2, **ways)
        decoder = Stack(block(a=FULL, c=cross), 2, **ways)
        return tiny_t5(encoder=encoder, decoder=decoder, loss_chunks=loss_chunks)
    blocks, layers = {
        "dense": (block(a=FULL, f=DENSE), 2),
        "experts": (block(a=FULL, f=experts(router=Switch(z_loss=0.01))), 2),
        "mixed": ([block(a=LOCAL), block(f=experts(router=TopK(), capacity_factor=None))], 5),
    }[family]
    return tiny_model(decoder=Stack(blocks, layers, **ways), loss_chunks=loss_chunks)


def batches(model):
    random = np.random.default_rng(0)
    # The later rows are emptier, so that microbatches differ in their numbers of tokens.
    order = [1, 1, 0, 1, 2, 3, 3, 3]
    for step in range(3):
        batch = {"seed": 3, "step": step, "total_steps": 3}
        for name in model.example_format.row_lengths(8):
            known = {"segment": SEGMENT[order], "position": POSITION[order]}
            batch[name] = known.get(name.removeprefix("source_"), random.integers(2, 50, (8, 8)))
        yield {name: np.asarray(x, np.int32) for name, x in batch.items()}


def layout_of(more):
    return more if more.startswith("batch") else f"{DEFAULT_LAYOUT},{more}"


@functools.cache
def trained(family, mesh="", more="", microbatches=1, **ways):
    runner = make_runner(mesh, layout_of(more))
    model, update = model_of(family, **ways), replace(UPDATE, microbatches=microbatches)
    step = training_step(model, update, runner.placement, 8, 8)
    return train_steps(runner, step, list(batches(model)))


GRID, CUBE = "batch:2,model:2", "batch:2,model:2,time:2"
WAYS = {
    "stored": {"mesh": "batch:4", "more": "stored.d_model:batch"},
    "two axes": {"mesh": "x:2,y:2", "more": "batch:x+y,experts:y+x,stored.d_model:y+x"},
    "length": {"mesh": "time:4", "more": "length:time"},
    "microbatches": {"microbatches": 4},
    "recompute": {"recompute": True},
    "loop": {"loop": True},
    "stored with heads": {"mesh": GRID, "more": "stored.d_model:batch"},
    "two axes with heads": {
        "mesh": CUBE,
        "more": "batch:batch,experts:batch,heads:model,d_ff:model+time,vocab:time+model",
    },
    "length with heads": {"mesh": CUBE, "more": "length:time"},
    "microbatches with heads": {"mesh": GRID, "microbatches": 2},
    "recompute with heads": {"mesh": GRID, "recompute": True},
    "loop with heads": {"mesh": GRID, "loop": True},
    "chunks with heads": {
        "mesh": GRID,
        "more": "stored.d_model:batch",
        "microbatches": 2,
        "loss_chunks": 4,
    },
    "all": {
        "mesh": CUBE,
        "more": "length:time,stored.d_model:batch+time",
        "microbatches": 2,
        "recompute": True,
        "loop": True,
    },
}
# Each alone on a dense model, each with heads and experts, and those that other layers add to.
CASES = [f"{'experts' if 'heads' in way else 'dense'}: {way}" for way in WAYS]
CASES += [f"{x}: {way}" for x in ("mixed", "t5") for way in ("length", "microbatches", "loop")]
CASES += [f"{family}: all" for family in ("experts", "mixed", "t5")] + ["t5: chunks with heads"]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_it_trains_as_one_device_does(case):
    family, way = case.split(": ")
    assert_same(trained(family, **WAYS[way]), trained(family), 1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"microbatches": 3}, "8 rows cannot be cut into Update.microbatches = 3"),
        ({"microbatches": 8}, "each split over 2 devices"),
        ({"frozen": "decoder/block_1"}, "block_1/.* but not .*block_0/.*Stack.loop = False"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(settings, message):
    model, placement = model_of("dense", loop=True), Placement.parse("batch:2")
    with pytest.raises(UserError, match=message):
        training_step(model, Update(**settings), placement, 8, 8)


def test_a_loop_can_freeze_a_weight_in_all_its_layers():
    step = training_step(model_of("dense", loop=True), Update(frozen="*/f"), Placement(), 8, 8)
    assert "decoder/block_1/a/query" in step.updated
    assert "decoder/block_1/f/input" in step.variables.keys() - step.updated
