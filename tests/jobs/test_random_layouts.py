"""Models, meshes and layouts that nobody chose. Each case is a seed, so a failure can be rerun."""

import random
from dataclasses import replace

import numpy as np
import pytest

from mtf_lib.checkpoint.progress import Progress
from mtf_lib.checkpoint.reading import checkpoints
from mtf_lib.checkpoint.writing import CheckpointWriter, Retention
from mtf_lib.cluster.hosts import Hosts
from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.layout import Placement
from mtf_lib.core.variable import Variable
from mtf_lib.decoding.choice import Sampling
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.jobs.sampling.text import Sampler
from mtf_lib.jobs.training.step import training_step
from mtf_lib.layers.attention.compressed import CompressedAttention
from mtf_lib.layers.attention.full import CrossAttention, SelfAttention
from mtf_lib.layers.attention.local import LocalAttention
from mtf_lib.layers.attention.relative import RelativePositions
from mtf_lib.layers.attention.rotary import Rotary
from mtf_lib.layers.evolved import BranchedConvolutions, ConvolutionBranch
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.layers.norms import LayerNorm, RMSNorm
from mtf_lib.layers.stack import Block, Stack
from mtf_lib.moe.routers.noisy_top_k import NoisyTopK
from mtf_lib.moe.routers.switch import NoTokenLeftBehind, Switch
from mtf_lib.moe.routers.top_k import TopK
from mtf_lib.optim.sgd import SGD
from mtf_lib.system.errors import UserError
from tests.jobs.test_more_splits import UPDATE, batches, experts
from tests.meshes import (
    Letters,
    assert_same,
    held_variables,
    make_runner,
    make_sampler,
    normal,
    tiny_model,
    tiny_t5,
    train_steps,
)

DIMENSIONS = ["batch", "length", "d_model", "d_ff", "heads", "d_kv", "vocab", "experts"]
DIMENSIONS += ["expert_hidden", "stored.d_model", "stored.d_ff", "stored.vocab"]


def any_placement(draw, dimensions):
    sizes = draw.choice([[2], [3], [4], [8], [2, 2], [2, 2], [2, 3], [4, 2], [2, 1, 2], [2, 2, 2]])
    axes = "xyz"[: len(sizes)]
    rules = {
        name: draw.sample(axes, min(draw.choice([1, 1, 1, 2]), len(axes)))
        for name in draw.sample(dimensions, draw.randint(1, min(4, len(dimensions))))
    }
    mesh = ",".join(f"{axis}:{size}" for axis, size in zip(axes, sizes, strict=True))
    return mesh, ",".join(f"{name}:{'+'.join(over)}" for name, over in rules.items())


def any_model(draw):
    """As a function of the ways to save memory, which may not change its results either."""
    pick, flip = draw.choice, lambda: draw.random() < 0.5
    heads = {"num_heads": 4, "d_kv": 4, "num_kv_heads": pick([None, 1, 2]), "use_bias": flip()}
    heads |= {"dropout_rate": pick([0, 0.1])}
    extra = {"extra_logit": pick([False, False, True])}
    places = pick([{}, {"rotary": Rotary(100)}, {"relative": RelativePositions(4, 6)}])
    mixing = pick(
        [
            SelfAttention(**heads, **extra, **places),
            SelfAttention(**heads, **extra, **places),
            LocalAttention(**heads, **extra, **places, radius=pick([1, 3])),
            CompressedAttention(**heads, factor=2),
            BranchedConvolutions(
                ConvolutionBranch(3, 2), ConvolutionBranch(2), ConvolutionBranch(3, separable=True)
            ),
        ]
    )
    router = pick([Switch(), TopK(), NoisyTopK(), NoTokenLeftBehind()])
    last = pick(
        [
            FeedForward(16, dropout_rate=0.1, gated=flip()),
            experts(router=router, capacity_factor=pick([0.5, 1.25])),
            experts(router=TopK(), capacity_factor=None),
        ]
    )
    norm, two_stacks = pick([RMSNorm(), LayerNorm()]), draw.random() < 0.25

    def make(**ways):
        def stack(*more):
            return Stack(
                Block([("a", mixing), *more, ("f", last)], norm, dropout_rate=0.1), 2, **ways
            )

        if two_stacks:
            return tiny_t5(
                vocab_size=56, encoder=stack(), decoder=stack(("c", CrossAttention(4, 4)))
            )
        return tiny_model(vocab_size=56, decoder=stack())

    return make


def one_step(runner, step, model):
    return train_steps(runner, step, [next(batches(model))])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_a_layout_gives_what_one_device_does_or_is_refused(seed):
    draw = random.Random(seed)
    make = any_model(draw)
    # With SGD, a weight's change is its gradient, and a tiny one is not scaled up.
    update = replace(UPDATE, optimizer=SGD())
    for _ in range(100):
        where = any_placement(draw, DIMENSIONS)
        model = make(recompute=draw.random() < 0.3, loop=draw.random() < 0.3)
        divided = replace(update, microbatches=draw.choice([1, 1, 2]))
        try:
            step = training_step(model, divided, Placement.parse(*where), 8, 8)
            break
        except UserError as error:
            print("Refused:", error)
            assert any(name in str(error) for name in (*DIMENSIONS, "microbatches"))
    print(where, model, divided)
    whole = one_step(make_runner(), training_step(make(), update, Placement(), 8, 8), make())
    assert_same(one_step(make_runner(*where), step, model), whole, 1e-4)


@pytest.mark.parametrize("seed", range(25))
def test_a_checkpoint_survives_any_pair_of_meshes(seed, tmp_path):
    draw, names = random.Random(seed), ["a", "b", "c"]
    dims = [mtf.Dimension(name, 24) for name in names]
    shapes = {f"rank_{n}": mtf.Shape(draw.sample(dims, n)) for n in range(4)}
    variables = [Variable(name, x, tf.float32, None) for name, x in shapes.items()]
    values = {name: normal(*x.to_integer_list, seed=seed) for name, x in shapes.items()}

    def restored(read):
        while True:
            where = any_placement(draw, names)
            try:
                Placement.parse(*where).check_shapes(shapes.values())
            except UserError:
                continue
            runner = make_runner(*where)
            runner.restore(variables, read)
            return runner

    first = restored(lambda name, index: values[name][index])
    writer = CheckpointWriter(str(tmp_path), Retention(), Hosts())
    writer.write(Progress("bytes", 1), first.snapshot())
    found = held_variables(restored(checkpoints(str(tmp_path))[0].read))
    np.testing.assert_equal(found, values)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["memory_length", "heads_per_group", "max_length", "buckets"])
@pytest.mark.parametrize("family", ["full", "grouped", "local", "compressed"])
def test_a_dimension_that_no_shipped_layout_splits_changes_nothing_or_is_refused(family, name):
    relative = RelativePositions(8, 6)
    attention = {
        "full": SelfAttention(2, 4),
        "grouped": SelfAttention(4, 4, 2, relative=relative, extra_logit=True, dropout_rate=0.1),
        "local": LocalAttention(4, 4, 2, radius=2, relative=relative),
        "compressed": CompressedAttention(4, 4, 2, factor=2),
    }[family]
    model, update = tiny_model(attention, layers=1), replace(UPDATE, optimizer=SGD())
    placement = Placement.parse("x:2", f"{name}:x")
    try:
        step = training_step(model, update, placement, 8, 8)
        placement.check_names(step.graph.dimension_names)
    except UserError as error:
        assert name in str(error)
        return
    whole = one_step(make_runner(), training_step(model, update, Placement(), 8, 8), model)
    assert_same(one_step(make_runner("x:2", f"{name}:x"), step, model), whole, 1e-4)

    greedy, prompts = Generation(6, Sampling(0)), ["abc", "f"]
    expected = list(make_sampler(model, greedy, "")[0](prompts, 0))
    runner = make_runner("x:2", f"{name}:x")
    sampler = Sampler(runner, model, Letters(), greedy, 4)
    try:
        runner.initialize(list(sampler.variables.values()), seed=4)
        assert list(sampler(prompts, 0)) == expected
    except UserError as error:
        assert name in str(error)
