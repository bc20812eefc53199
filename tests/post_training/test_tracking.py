"""`--track`, with each service's own library writing to local files."""

import json
import sys

import pytest

from tests.commands import finish, losses, mtf, spawn, train_arguments


def tracked(service, run, text_file, steps, **environment):
    arguments = f"--track={service}", f"--steps={steps}", "--mesh=batch:1"
    result = finish(
        spawn(*train_arguments(run, text_file, *arguments), env=environment, cwd=run.parent)
    )
    assert result.status == 0, result.err
    assert "has failed" not in result.err, result.err
    return json.loads((run / f"tracking_{service}.json").read_text())["run_id"]


@pytest.mark.slow
def test_mlflow_gets_every_step_of_a_resumed_run(tmp_path, text_file, monkeypatch):
    store = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    first, second = (tracked("mlflow", tmp_path / "run", text_file, n, **store) for n in (2, 4))
    for name, value in (store | {"MLFLOW_DISABLE_TELEMETRY": "true"}).items():
        monkeypatch.setenv(name, value)
    from mlflow import MlflowClient

    client = MlflowClient()
    history = client.get_metric_history(first, "loss")
    assert [(x.step, x.value) for x in history] == list(enumerate(losses(tmp_path / "run"), 1))
    run = client.get_run(second)
    assert (first, run.info.status, run.data.params["d_model"]) == (second, "FINISHED", "16")


@pytest.mark.slow
def test_weights_and_biases_gets_every_step(tmp_path, text_file):
    folders = ["WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"]
    offline = dict.fromkeys(folders, str(tmp_path)) | {"WANDB_MODE": "offline"}
    run_id = tracked("wandb", tmp_path / "run", text_file, 3, **offline)
    (record,) = tmp_path.glob(f"wandb/offline-run-*/run-{run_id}.wandb")
    assert all(repr(loss).encode() in record.read_bytes() for loss in losses(tmp_path / "run"))


def test_a_missing_library_is_named_before_training(tmp_path, text_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    result = mtf(*train_arguments(tmp_path / "run", text_file, "--track=wandb"))
    assert "[wandb]" in result.err
    assert not (tmp_path / "run").exists()
