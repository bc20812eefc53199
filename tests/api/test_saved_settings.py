"""A Trainer's run opens elsewhere, without its model being named again."""

import functools
import inspect
import json
import sys
from dataclasses import dataclass

import numpy as np
import pytest

import mtf_lib
from mtf_lib import UserError, mtf, parts
from mtf_lib.config.configuration import Configuration
from mtf_lib.config.describing import CannotDescribe, Description
from mtf_lib.config.own_parts import own_part
from mtf_lib.data.vocabulary.kinds import ByteVocabulary
from mtf_lib.jobs.training.config_file import with_header
from tests import commands
from tests.meshes import every_attention, normal, tiny_model, tiny_t5
from tests.promises.names import MODELS


def halve(x, context, state=()):
    return mtf_lib.Output(x * 0.5)


@dataclass(frozen=True)
class Scale:
    factor: float

    def __call__(self, x, context, state=()):
        return mtf_lib.Output(x * self.factor)


class Forgetful:
    def __init__(self, size=8):
        self.narrow = mtf.Dimension("narrow", size)

    def __call__(self, x, context, state=()):
        return mtf_lib.Output(x)


class Doubling(Forgetful):
    def __init__(self, factor):
        self.factor = factor * 2


class Keeping(Forgetful):
    def __init__(self, factor, offset=0):
        self.factor, self.offset = factor, offset


class Line(mtf_lib.Model):
    inputs = {"x": ("features:3", "float32")}  # noqa: RUF012

    def __init__(self, units):
        self.units = mtf.Dimension("units", units)

    def predict(self, batch):
        return mtf_lib.linear(batch["x"], "line", [batch["x"].shape[1]], [self.units])

    def loss(self, batch, training):
        return mtf.square(self.predict(batch) - 1)


def reopened(model, folder, update=parts.Update()):
    description = Description()
    description.add_run(model)
    description.add(update)
    (folder / "config.gin").write_text(with_header(description.text()))
    config = Configuration(base=str(folder))
    return config.any_model(ByteVocabulary()), config.update


@pytest.mark.parametrize("name", MODELS)
def test_every_shipped_model_is_described_whole(name, tmp_path):
    config = Configuration(
        [f"models/{name}.gin"], ["Environment.name = 'mtf/Catch-v0'"] * ("policy" in name)
    )
    model = config.any_model(ByteVocabulary())
    assert repr(reopened(model, tmp_path, config.update)) == repr((model, config.update))


def test_parts_that_differ_and_parts_of_ones_own_are_described(tmp_path):
    own = [("halve", halve), ("branches", [Scale(2.0), Scale(np.float32(0.5))])]
    own.append(("kept", Keeping(3)))
    model = tiny_t5(vocab_size=258, encoder=every_attention(*own))
    optimizer = parts.ByPattern([("embedding", parts.AdamW(0.5), 0.1), ("*", parts.AdamW())])
    again, update = reopened(model, tmp_path, parts.Update(optimizer))
    assert dict(again.encoder.block.sublayers)["branches"] == [Scale(2.0), Scale(0.5)]
    assert dict(again.encoder.block.sublayers)["halve"] is halve
    assert vars(dict(again.encoder.block.sublayers)["kept"]) == {"factor": 3, "offset": 0}
    assert repr(again.decoder) == repr(model.decoder)
    assert repr(again.encoder.block.sublayers[:3]) == repr(model.encoder.block.sublayers[:3])
    assert repr(update.optimizer) == repr(optimizer)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (Forgetful(4), "arguments of a Forgetful"),
        (Doubling(4), "arguments of a Doubling"),
        (lambda x, context, state: x, "top level"),
        (functools.wraps(halve)(lambda x, context, state: x), "top level"),
        (functools.partial(halve), "from functools"),
        (Keeping({mtf.Dimension("a", 2): 1}), "cannot write the dict"),
    ],
)
def test_a_part_that_could_not_be_made_again_is_not_guessed_at(layer, reason):
    with pytest.raises(CannotDescribe, match=reason):
        Description().add_run(tiny_model(feed_forward=layer))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("os:system", None, "for your own code"),
        ("psutil:Popen", None, "for your own code"),
        ("mtf_lib.system.files:remove", None, "for your own code"),
        ("tests.commands:subprocess.Popen", {"args": "true"}, "is not there now"),
        ("tests.commands:spawn", {}, "is no model, objective, layer or optimizer"),
        ("no_such_module:Layer", {}, "add that to PYTHONPATH"),
    ],
)
def test_a_saved_run_names_only_parts(name, arguments, message):
    with pytest.raises(UserError, match=message):
        own_part(name, arguments)


def test_a_script_is_imported_only_if_that_runs_no_training(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    (tmp_path / "a_script.py").write_text(f"{inspect.getsource(halve)}\nraise SystemExit\n")
    with pytest.raises(UserError, match="would run the whole script again"):
        own_part("a_script:halve", is_script=True)
    work = "if __name__ == '__main__':\n    raise SystemExit\n"
    guarded = f"import mtf_lib\n{inspect.getsource(halve)}\n{work}"
    (tmp_path / "a_script.py").write_text(guarded)
    assert own_part("a_script:halve", is_script=True).__name__ == "halve"


@pytest.mark.slow
def test_a_run_of_text_opens_on_the_command_line_and_in_a_predictor(tmp_path, text_file):
    model = tiny_model(feed_forward=Scale(0.5), vocab_size=258, layers=1)
    with mtf_lib.Trainer(model, tmp_path, "batch:1", batch_size=2) as trainer:
        trainer.train({"text": ["abc"]}, steps=2)
        loss, text = trainer.evaluate(text_file)["loss"], trainer.sample("a", 4, temperature=0)
    run = f"--model_dir={tmp_path}", "--mesh=batch:1"
    (figures,) = commands.mtf("eval", *run, f"--data={text_file}").records
    assert figures["loss"] == pytest.approx(loss)
    with mtf_lib.Predictor(tmp_path, mesh="batch:1", max_new_tokens=4, temperature=0) as predictor:
        assert predictor("a") == text

    assert "no evaluation data" in commands.mtf("eval", *run).err
    assert "on data in memory. Give --data" in commands.mtf("train", *run, "--steps=3").err
    assert commands.mtf("train", *run, "--steps=3", f"--data={text_file}").status == 0
    from_the_command = (tmp_path / "config.gin").read_text()
    with mtf_lib.Trainer(model, tmp_path, "batch:1", batch_size=2) as trainer:
        trainer.train(text_file, steps=4)
    assert (tmp_path / "config.gin").read_text() == from_the_command


def test_a_run_of_arrays_does_too(tmp_path):
    data = {"x": normal(4, 3)}
    np.savez(tmp_path / "x.npz", **data)
    with mtf_lib.Trainer(Line(2), tmp_path / "run", "batch:1") as trainer:
        trainer.train(data, steps=1)
        expected = data["x"] @ trainer.variables()["line"]
    with mtf_lib.Predictor(tmp_path / "run", mesh="batch:2") as predictor:
        np.testing.assert_allclose(predictor(data), expected, atol=1e-6)
    result = commands.mtf("sample", f"--model_dir={tmp_path}/run", f"--input={tmp_path}/x.npz")
    np.testing.assert_allclose([x["prediction"] for x in result.records], expected, atol=1e-6)
    described = commands.mtf("inspect", f"--model_dir={tmp_path}/run", "--json").out
    assert json.loads(described)["variables"][0]["dimensions"] == ["features", "units"]


def test_a_config_is_replaced_only_if_it_is_the_trainers_own_and_out_of_date(tmp_path):
    data, config = {"x": normal(4, 3)}, tmp_path / "config.gin"

    def train(model, data, steps):
        with mtf_lib.Trainer(model, tmp_path, "batch:1") as trainer:
            trainer.train(data, steps)

    class Local(Line):
        pass

    train(Line(2), data, 1)
    written = config.read_text()
    with pytest.raises(UserError, match="does not exist"):
        train(Local(2), tmp_path / "typo.npz", 2)
    assert config.read_text() == written
    config.write_text(edited := written + "Run.seed = 1\n")
    train(Line(2), data, 2)
    assert config.read_text() == edited
    config.write_text(written)
    train(Local(2), data, 3)
    assert not config.exists()


def test_a_model_that_is_named_again_stands_by_itself(tmp_path):
    reopened(tiny_model(vocab_size=258, z_loss=0.5), tmp_path)
    named = Configuration(["models/lm_base.gin"], base=str(tmp_path)).model(ByteVocabulary())
    changed = Configuration([], ["FeedForward.d_ff=8"], base=str(tmp_path)).model(ByteVocabulary())
    assert (named.z_loss, changed.z_loss, changed.decoder.sublayers[1].d_ff) == (0, 0.5, 8)
