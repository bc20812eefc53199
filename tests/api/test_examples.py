"""The examples that are Python programs."""

import ast
import importlib
import runpy
import sys

import numpy as np
import pytest

import mtf_lib
from tests.commands import ROOT, losses, mtf


@pytest.fixture
def example(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "examples"), *sys.path])
    return importlib.import_module


@pytest.fixture
def run_script(example, monkeypatch, tmp_path, capsys):
    """Runs an example as the main program, with `tmp_path` as its run, and gives what it prints."""

    def run(name):
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path)])
        runpy.run_module(name, run_name="__main__", alter_sys=True)
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda x: x.stem)
def test_an_example_uses_only_public_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("mtf_lib"):
            assert node.module == "mtf_lib"
            assert {x.name for x in node.names} <= set(mtf_lib.__all__)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "mtf_lib":
            assert node.attr in mtf_lib.__all__


def test_two_towers_learn_to_match_pairs(run_script, example, tmp_path):
    recall = float(run_script("two_towers").split()[-1])
    assert recall > 0.9
    np.savez(tmp_path / "pairs.npz", **example("two_towers").pairs(200, seed=2))
    arguments = f"--model_dir={tmp_path}", f"--data={tmp_path}/pairs.npz", "--mesh=batch:1"
    (unsplit,) = mtf("eval", *arguments).records
    assert unsplit["recall"] == pytest.approx(recall, abs=1e-3)


@pytest.mark.slow
def test_a_recurrent_model_decodes_with_its_state(run_script, tmp_path):
    assert run_script("recurrent_lm") == "[' is warm', ' cold', 'reen is mild']\n"
    with mtf_lib.Predictor(tmp_path, mesh="batch:1", beam_size=2) as predictor:
        assert predictor("blu") == "e is cold"


def test_an_optimizer_of_ones_own_trains_until_a_callback_stops_it(run_script):
    *_, last_sample, end = run_script("own_optimizer").splitlines()
    assert last_sample.endswith("'row, row, row your boat'")
    assert int(end.split()[-1]) < 200


@pytest.mark.slow
def test_the_net_learns_the_same_under_four_layouts(example):
    first, *others = example("two_layer_net").main().values()
    assert first["accuracy"] > 0.85 and first["examples"] == 1000
    assert [x["loss"] for x in others] == pytest.approx([first["loss"]] * 3, abs=1e-3)


@pytest.mark.slow
def test_the_custom_layer_learns_its_text(example):
    assert example("custom_layer").main() == [" fish", " whale", " turtle"]


def test_the_stencil_agrees_with_numpy(example):
    assert example("heat_stencil").main() < 1e-6


def test_the_net_plugs_into_the_command_line(example, tmp_path):
    points, run = example("two_layer_net").points(101, seed=0), f"--model_dir={tmp_path}/run"
    np.savez(tmp_path / "all.npz", **points)
    np.savez_compressed(tmp_path / "held.npz", x=points["x"][90:])
    own = ["--module_import=two_layer_net", "--gin_param=Run.model=@TwoLayerNet"]
    split = ["--mesh=x:4", "--layout=hidden:x", "--holdout=0.1", "--steps=20"]
    result = mtf("train", run, *own, *split, f"--data={tmp_path}/all.npz")
    assert result.status == 0, result.err
    assert len(losses(tmp_path / "run")) == 2

    (figures,) = mtf("eval", run, "--mesh=batch:2").records
    found = mtf("sample", run, "--mesh=batch:1", f"--input={tmp_path}/held.npz").records
    assert figures["examples"] == len(found) == 11
    right = [x["prediction"] for x in found] == points["label"][90:]
    assert figures["accuracy"] == pytest.approx(right.mean())

    for arguments, message in [
        (["eval", f"--data={tmp_path}/held.npz"], "held.npz lacks 'label'"),
        (["eval", f"--data={tmp_path}/run/config.gin"], "config.gin is not an .npz file"),
        (["sample", "--prompt=a"], "takes no prompt"),
        (["export", f"--output={tmp_path}/out", "--format=huggingface"], "no model like this"),
    ]:
        result = mtf(*arguments, run)
        assert (result.status, message in result.err) == (2, True), result.err
