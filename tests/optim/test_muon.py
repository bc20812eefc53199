"""Muon against NumPy, and muP against the sizes that it is meant to keep."""

import numpy as np
import pytest

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.layout import DEFAULT_LAYOUT, Placement
from mtf_lib.core.step import building
from mtf_lib.jobs.training.step import Update, training_step
from mtf_lib.layers.attention.full import SelfAttention
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.layers.linear import matrix
from mtf_lib.models.images.resnet import ResNet
from mtf_lib.optim.adafactor import Adafactor
from mtf_lib.optim.adamw import AdamW
from mtf_lib.optim.base import Clock
from mtf_lib.optim.gradients import apply_gradients
from mtf_lib.optim.muon import Muon
from mtf_lib.optim.schedules import Schedule
from tests.commands import slow
from tests.jobs.test_more_splits import batches
from tests.jobs.test_pipelines import model_of
from tests.meshes import assert_same, held_variables, make_runner, normal, tiny_model, train_steps

RATE = 0.05
DECAY = 0.1
# The copies, inputs and outputs of each matrix.
MATRICES = {
    "query": ("", "d_model:8", "heads:4,d_kv:4"),
    "output": ("", "heads:2,d_kv:2", "d_model:8"),
    "experts": ("experts:2", "d_ff:12", "d_model:8"),
}


def muon_in_numpy(weight, gradients):
    momentum = 0
    for gradient in gradients:
        momentum = 0.95 * momentum + 0.05 * gradient
        x = 0.05 * gradient + 0.95 * momentum
        x = x / (np.linalg.norm(x) + 1e-7)
        is_tall = x.shape[0] > x.shape[1]
        x = x.T if is_tall else x
        for _ in range(5):
            gram = x @ x.T
            x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
        x = x.T if is_tall else x
        weight = weight * (1 - RATE * DECAY) - RATE * 0.2 * max(x.shape) ** 0.5 * x
    return weight


def test_split_matrices_follow_the_formula():
    runner = make_runner("x:2,y:2,z:2", "d_model:x,heads:y,d_ff:y,experts:z")
    sizes = {}
    with building(runner.placement) as graph:
        gradients = {}
        for name, texts in MATRICES.items():
            copies, inputs, outputs = shapes = [mtf.convert_to_shape(x) for x in texts]
            sizes[name] = [shape.size for shape in shapes]
            shape = matrix(
                graph.mesh, name, inputs.dims, outputs.dims, tf.float32, 1, copies.dims
            ).shape
            gradients[graph.trainable_variables[-1]] = graph.input(name, shape.dims, tf.float32)
        clock = Clock(mtf.constant(graph.mesh, 0), mtf.constant(graph.mesh, RATE))
        updates = apply_gradients(Muon(weight_decay=DECAY), gradients, clock)
        step = graph.finish("test", {"step": clock.step}, updates)
    runner.initialize(list(step.variables.values()), seed=0)
    before = held_variables(runner)
    given = [{name: normal(*before[name].shape, seed=n) for name in MATRICES} for n in range(3)]
    for batch in given:
        runner.run(step, batch)
    for name, size in sizes.items():
        for copy, weight in enumerate(before[name].reshape(size)):
            expected = muon_in_numpy(
                np.float64(weight), [x[name].reshape(size)[copy] for x in given]
            )
            actual = held_variables(runner)[name].reshape(size)[copy]
            np.testing.assert_allclose(actual, expected, atol=2e-6)


def test_only_hidden_matrices_get_muon():
    def with_muon(model, length):
        step = training_step(model, Update(Muon()), Placement(), 2, length)
        weights = {name for name, x in step.variables.items() if x.trainable}
        chosen = {name for name in weights if f"optimizer/{name}/momentum" in step.variables}
        assert all(f"optimizer/{name}/first_moment" in step.variables for name in weights - chosen)
        return chosen, {name for name in weights if step.variables[name].is_matrix}

    chosen, matrices = with_muon(tiny_model(layers=1, tie_output=False), 8)
    assert matrices - chosen == {"embedding", "decoder/positions", "output"}
    resnet = ResNet(image_size=8, classes=3, stage_blocks=[1], stage_filters=[8])
    chosen, matrices = with_muon(resnet, 0)
    assert len(matrices - chosen) == 2 < len(chosen)  # The first convolution, and the classifier.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "more"),
    [("batch:2,model:2", "stored.d_model:batch"), ("stage:2,batch:2,model:2", "layers:stage")],
)
def test_it_trains_as_one_device_does(mesh, more):
    def trained(mesh, layout):
        runner = make_runner(mesh, layout)
        model = model_of("experts")
        update = Update(Muon(weight_decay=DECAY, other=Adafactor()), Schedule("constant", 0.01))
        step = training_step(model, update, runner.placement, 8, 8)
        return train_steps(runner, step, list(batches(model)))

    assert_same(trained(mesh, f"{DEFAULT_LAYOUT},{more}"), trained("", ""), 1e-4)


@pytest.mark.parametrize("optimizer", [slow(AdamW()), slow(Muon()), slow(Adafactor())], ids=repr)
def test_under_mup_a_step_gains_about_as_much_at_any_width(optimizer):
    def gain(width, base_width):
        """How far one small step on the hidden matrices lowers the loss of its own batch."""
        sublayers = SelfAttention(width // 8, 8), FeedForward(2 * width)
        model = tiny_model(*sublayers, layers=1, d_model=width, base_width=base_width)
        runner = make_runner()
        frozen = ["embedding", "*/positions", "*/scale"]
        update = Update(optimizer, Schedule("constant", 1e-4), frozen=frozen)
        batch = next(batches(model))
        step = training_step(model, update, runner.placement, 8, 8)
        before, after = train_steps(runner, step, [batch, batch])["nats"]
        return before - after

    narrow = gain(32, 32)
    assert narrow == gain(32, None)
    assert 0.4 < gain(512, 32) / narrow < 1.5
    assert gain(512, None) / narrow > 2.5
