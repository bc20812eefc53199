"""A mistaken setting is refused by name, before anything is compiled."""

import inspect
import re
from dataclasses import asdict, fields, replace

import pytest

import mtf_lib
from mtf_lib import UserError, parts
from mtf_lib.core.layout import Placement
from mtf_lib.jobs.steps import model_variables
from mtf_lib.jobs.training.plan import Training
from mtf_lib.jobs.training.step import training_step
from mtf_lib.jobs.training.throughput import Speed
from tests.commands import mtf, train_arguments

DENSE = parts.FeedForward(8)
BLOCK = parts.Block([("dense", DENSE)])
STACK = parts.Stack(BLOCK, 1)
NEEDED = {"block": BLOCK, "encoder": STACK, "decoder": STACK, "experts": parts.Experts(8)}
NEEDED |= {"sublayers": BLOCK.sublayers, "short_factors": [1], "long_factors": [2]}
NEEDED |= {"environment": parts.Environment("CartPole-v1")}
CLASSES = [Training, *(getattr(parts, name) for name in parts.__all__)]


def make(cls, **settings):
    parameters = inspect.signature(cls).parameters.values()
    needed = {x.name: NEEDED.get(x.name, 4) for x in parameters if x.default is x.empty}
    return cls(**needed | settings)


@pytest.mark.parametrize("cls", CLASSES)
def test_a_switch_takes_no_string(cls):
    for name in (x.name for x in fields(cls) if x.type is bool and x.init):
        with pytest.raises(UserError, match=f"{cls.__name__}.{name} must be True or False"):
            make(cls, **{name: "False"})


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("MixtureOfExperts.experts", DENSE),
        ("MixtureOfExperts.shared", parts.Experts(8)),
        ("SelfAttention.rotary", parts.RelativePositions()),
        ("SelfAttention.relative", parts.Rotary()),
        ("LanguageModel.decoder", BLOCK),
        ("ImageTransformer.decoder", BLOCK),
        ("EncoderDecoder.encoder", BLOCK),
        ("Encoder.encoder", BLOCK),
        ("Denoiser.noise", DENSE),
        ("Stack.block", STACK),
        ("Block.norm", DENSE),
        ("Update.skip", parts.Schedule()),
        ("Adafactor.gradient_epsilon", None),
        ("Adafactor.weight_epsilon", None),
        ("Adafactor.decay_exponent", None),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(setting, value):
    cls, name = setting.split(".")
    with pytest.raises(UserError, match=re.escape(setting)):
        make(getattr(parts, cls), **{name: value})


def test_layers_that_share_relative_positions_need_the_same_heads():
    def variables(shared):
        relative = parts.RelativePositions(shared=shared)
        layers = [(f"a{n}", parts.SelfAttention(n, 4, relative=relative)) for n in (2, 4)]
        model = make(parts.LanguageModel, decoder=parts.Stack(parts.Block(layers), 1))
        return model_variables(model, Placement())

    assert "decoder/block_0/a4/relative_positions" in variables(False)
    with pytest.raises(UserError, match=r"\[32, 2\], and \[32, 4\]. Set RelativePositions.shared"):
        variables(True)


def test_an_encoder_has_chunks_of_tokens_but_not_of_classes():
    model = make(parts.Encoder, label_each="token", loss_chunks=2)
    assert (
        "_chunks" in training_step(model, parts.Update(), Placement(), 2, 4).graph.dimension_names
    )
    with pytest.raises(UserError, match="loss_chunks"):
        replace(model, label_each="word", classes=["a", "b"])


@pytest.mark.parametrize("name", ["gradient_norm", "skipped_steps", *asdict(Speed(0, 0, 0))])
def test_a_models_figure_cannot_hide_one_of_the_logs(name):
    class Own(mtf_lib.Model):
        def __init__(self):
            self.inputs = {"x": ("", "float32")}

        def loss(self, batch, training):
            return {"loss": batch["x"], name: batch["x"]}

    with pytest.raises(UserError, match="a name that the logs use"):
        model_variables(Own(), Placement())


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--gin_param=Training.reinitialize='embedding'", "needs --init_from"),
        ("--eval_decode", "--eval_decode needs --eval_data"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(tmp_path, text_file, argument, message):
    result = mtf(*train_arguments(tmp_path, text_file, "--mesh=batch:1", argument))
    assert (result.status, message in result.err) == (2, True), result.err
