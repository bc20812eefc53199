"""What recurs is lowered once, and gives what it would if each occurrence were lowered."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from mtf_lib.core.exact_graph import ExactGraph
from mtf_lib.core.layout import Placement
from mtf_lib.core.lora import LoRA
from mtf_lib.core.weight_settings import WeightSettings
from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.rules import GenerationShape
from mtf_lib.decoding.steps import decoding_step
from mtf_lib.jobs.sampling.requests import Generation, token_rules
from mtf_lib.jobs.training.step import Update, training_step
from mtf_lib.layers.attention.full import SelfAttention
from mtf_lib.layers.attention.rotary import Rotary
from mtf_lib.layers.stack import Block, Stack
from mtf_lib.optim.adamw import AdamW
from mtf_lib.optim.by_pattern import ByPattern
from mtf_lib.optim.schedules import Schedule
from mtf_lib.runners.xla.lowering import lower
from mtf_lib.runners.xla.program import Program
from tests.meshes import Letters, make_runner, make_sampler, tiny_model, train_steps


def decoding_program(model):
    shape, rules = GenerationShape(2, 4, 4), token_rules(Letters())
    return lower(decoding_step(model, Placement(), shape, Sampling(0), rules))


def turn_off(monkeypatch):
    monkeypatch.setattr(ExactGraph, "routine", lambda *_: nullcontext())


def test_decoding_lowers_one_block_for_the_prompt_and_one_for_a_token():
    program = decoding_program(tiny_model(layers=5, vocab_size=8))
    assert len(program.routines) == 2
    assert Program.from_json(program.to_json()) == program


def test_a_users_layer_is_lowered_each_time():
    assert not decoding_program(tiny_model(norm=lambda x: x * 2, vocab_size=8)).routines


@pytest.mark.slow
def test_blocks_that_differ_only_in_a_number_or_an_adapter_stay_apart(monkeypatch):
    blocks = [Block([("attention", SelfAttention(2, 4, rotary=Rotary(x)))]) for x in (2, 900)]
    model = tiny_model(decoder=Stack(blocks, 5), vocab_size=8, tie_output=False)
    model = model.with_weight_settings(WeightSettings(lora=LoRA(2, targets="*/block_2/*/query")))

    def texts():
        sampler, _ = make_sampler(model, Generation(12, Sampling(1.0)), "model:2")
        return list(sampler(["ab", "c d", "fed", "a"], 0))

    assert len(decoding_program(model).routines) == 4
    shared = texts()
    turn_off(monkeypatch)
    monkeypatch.setattr("mtf_lib.runners.xla.runner.lower_with_cache", lower)
    assert shared == texts()


def test_weights_of_one_shape_keep_their_own_optimizers():
    rules = [("*/key", AdamW(0.5, 0.5)), ("*", AdamW(0.9, 0.9))]
    update = Update(ByPattern(rules), Schedule("constant", 0.1))
    model = tiny_model(layers=1)

    def key_and_value_moments(update):
        runner = make_runner()
        step = training_step(model, update, runner.placement, 2, 4)
        batch = {k: np.ones(x.shape.to_integer_list) for k, x in step.inputs.items()}
        batch["inputs"] = np.arange(8).reshape(2, 4)
        changes = train_steps(runner, step, [batch])
        prefix = "optimizer/decoder/block_0/attention"
        return [changes[f"{prefix}/{x}/first_moment changes"] for x in ("key", "value")]

    key, value = key_and_value_moments(update)
    plain_key, plain_value = key_and_value_moments(replace(update, optimizer=AdamW(0.9, 0.9)))
    assert np.abs(plain_key).max() > 0
    assert key == pytest.approx(plain_key * 5, rel=1e-4, abs=1e-8)
    assert value == pytest.approx(plain_value, rel=1e-4, abs=1e-8)
