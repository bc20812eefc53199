"""The examples that are Python programs."""

import importlib
import sys

import numpy as np
import pytest

from tests.commands import ROOT, losses, mtf


@pytest.fixture
def example(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "examples"), *sys.path])
    return importlib.import_module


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
        (["export", f"--output={tmp_path}/out"], "TwoLayerNet reads images or other arrays"),
    ]:
        result = mtf(*arguments, run)
        assert (result.status, message in result.err) == (2, True), result.err
