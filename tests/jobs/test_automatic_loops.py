"""A deep stack loops by itself, unless that is not known to be safe."""

from dataclasses import replace

import pytest

from mtf_lib.config.configuration import Configuration
from mtf_lib.core import stacking
from mtf_lib.core.layout import Placement
from mtf_lib.jobs.steps import evaluation_step, model_variables, scoring_step
from mtf_lib.jobs.training.step import Update, training_step
from mtf_lib.optim.adamw import AdamW
from mtf_lib.optim.by_pattern import ByPattern
from tests.commands import losses, slow, train
from tests.meshes import tiny_model

DEEP = tiny_model(layers=8)
UNROLLED = replace(DEEP, decoder=replace(DEEP.decoder, loop=False))


class OwnOptimizer:
    def change(self, weight, gradient, slots, clock):
        return gradient * clock.learning_rate


def loops(step):
    return any(map(stacking.is_stack, step.held))


def test_every_step_of_a_deep_model_loops():
    assert loops(training_step(DEEP, Update(), Placement(), 2, 4))
    assert loops(evaluation_step(DEEP, Placement(), 2, 4))
    assert loops(scoring_step(DEEP, Placement(), 2, 4))


@pytest.mark.parametrize(
    ("model", "update"),
    [
        (tiny_model(layers=7), Update()),
        (UNROLLED, Update()),
        (tiny_model(layers=8, norm=lambda x: x), Update()),
        (DEEP, Update(OwnOptimizer())),
        (DEEP, Update(frozen="*/block_0/*")),
        (DEEP, Update(ByPattern([("*/block_7/*", AdamW(0.5)), ("*", AdamW())]))),
    ],
)
def test_others_are_built_a_layer_at_a_time(model, update):
    assert not loops(training_step(model, update, Placement(), 2, 4))


def test_variables_are_listed_layer_by_layer_and_decoding_gets_no_stacks():
    variables = model_variables(DEEP, Placement())
    assert list(variables) == list(model_variables(UNROLLED, Placement()))
    assert not any(x.stack for x in variables.values())


def test_a_new_run_does_not_inherit_the_default_that_earlier_releases_saved(tmp_path, text_file):
    settings = "--steps=1", "--mesh=batch:1", "--gin_param=Stack.loop=False"
    run = str(train(tmp_path, text_file, *settings))

    def loop(*bindings, new_job):
        config = Configuration(bindings=bindings, base=run, new_job=new_job)
        return config.model(config.vocabulary()).decoder.loop

    assert loop(new_job=True) is None
    assert loop("Stack.loop=False", new_job=True) is False
    assert loop(new_job=False) is False


@pytest.mark.parametrize("more", [slow([]), slow(["--lora=2"])])
def test_it_trains_as_it_would_without_the_loop(tmp_path, text_file, more):
    deep = "--gin_param=num_layers=8", "--steps=4", "--mesh=batch:2", *more
    looped = train(tmp_path / "a", text_file, *deep)
    unrolled = train(tmp_path / "b", text_file, *deep, "--gin_param=Stack.loop=False")
    assert losses(looped) == pytest.approx(losses(unrolled), rel=1e-5)
