import shutil
import signal

import numpy as np
import pytest

from mtf_lib.checkpoint import writing
from mtf_lib.jobs.evaluation.evaluator import Evaluator
from mtf_lib.jobs.metrics_log import MetricsLog
from tests.commands import (
    finish,
    logged_lines,
    losses,
    metrics,
    mtf,
    saved_bytes,
    saved_steps,
    slow,
    train,
    train_arguments,
    wait_for,
)

ONE = "--mesh=batch:1"


def test_training_goes_on_while_a_save_is_written(tmp_path, text_file, trained_run, monkeypatch):
    write = writing.write_slices

    def write_once_training_is_ahead(*arguments):
        wait_for(lambda: logged_lines(tmp_path) == 10)
        write(*arguments)

    monkeypatch.setattr(writing, "write_slices", write_once_training_is_ahead)
    train(tmp_path, text_file, ONE, "--save_every=5")
    shutil.rmtree(tmp_path / "checkpoints/step-00000010")
    train(tmp_path, text_file, ONE)
    assert saved_bytes(tmp_path) == saved_bytes(trained_run)


def flip_a_byte(content):
    return content[:100] + bytes([content[100] ^ 1]) + content[101:]


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("model.data*", flip_a_byte),
        slow("model.data*", lambda content: content[:-9]),
        ("model.index", lambda content: content[:50]),
        slow("model.data*", None),
        ("progress.json", lambda content: b""),
    ],
)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(
    tmp_path, text_file, trained_run, pattern, damage
):
    train(tmp_path, text_file, ONE, "--save_every=4", "--steps=8")
    (path,) = tmp_path.glob(f"checkpoints/step-00000008/{pattern}")
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    result = mtf(*train_arguments(tmp_path, text_file, ONE))
    assert result.status == 0, result.err
    assert any("step-00000008" in x and "damaged" in x for x in result.err.splitlines())
    assert saved_bytes(tmp_path) == saved_bytes(trained_run)
    assert losses(tmp_path) == losses(trained_run)
    assert list(tmp_path.glob("checkpoints/step-00000008-damaged-*"))


def test_with_no_intact_checkpoint_the_run_is_not_started_again(tmp_path, text_file, trained_run):
    run = shutil.copytree(trained_run, tmp_path / "run")
    (run / "checkpoints/step-00000010/model.index").write_bytes(b"")
    result = mtf(*train_arguments(run, text_file, ONE))
    assert (result.status, losses(run)) == (2, losses(trained_run))
    assert "damaged" in result.err


def test_a_torn_last_line_of_metrics_is_dropped(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 2}\n{"step": 2, "lo')
    log = MetricsLog(str(tmp_path), since=2)
    log.add({"step": 2, "loss": np.nan})
    log.close()
    assert losses(tmp_path) == [2, None]


def test_early_stopping(tmp_path, text_file):
    (tmp_path / "other.txt").write_text("ZYXW" * 20)
    more = [
        ONE,
        "--eval_data",
        tmp_path / "other.txt",
        "--eval_every=5",
        "--patience=2",
        "--steps=500",
    ]
    for _ in range(2):
        train(tmp_path / "run", text_file, *more)
        found = [line["eval_loss"] for line in metrics(tmp_path / "run", "eval_loss")]
        assert np.argmin(found) == len(found) - 3
        assert saved_steps(tmp_path / "run")[-2:] == [5 * len(found) - 10, 5 * len(found)]


@pytest.mark.slow
def test_watching_evaluates_each_checkpoint_as_it_appears(tmp_path, text_file, background):
    watch = ["eval", "--watch", f"--model_dir={tmp_path}", f"--data={text_file}"]
    watcher = background(*watch)
    assert "Waiting for a checkpoint" in watcher.stderr.readline() + watcher.stderr.readline()
    train(tmp_path, text_file, ONE, "--save_every=4", "--eval_data", text_file)
    found = finish(watcher).records
    assert [result["step"] for result in found] == [4, 8, 10]
    assert found[-1]["loss"] == pytest.approx(metrics(tmp_path, "eval_loss")[-1]["eval_loss"])
    (folder,) = tmp_path.glob("eval-*")
    assert len(metrics(folder, "eval_loss")) == 3
    assert mtf(*watch, ONE).records == []


def test_settings_that_led_to_no_checkpoint_are_not_kept(tmp_path, text_file, trained_run):
    run = shutil.copytree(trained_run, tmp_path / "run")
    result = mtf(
        *train_arguments(run, text_file, ONE, "--steps=20", "--gin_param=learning_rate=1e22")
    )
    assert "non-finite" in result.err
    assert (run / "config.gin").read_text() == (trained_run / "config.gin").read_text()


@pytest.mark.parametrize("steps", [slow(5), 10])
def test_an_evaluation_that_a_signal_cut_short_is_made_up(tmp_path, text_file, monkeypatch, steps):
    more = [ONE, "--eval_data", text_file, "--eval_every=5", f"--steps={steps}"]
    evaluate = Evaluator.__call__
    with monkeypatch.context() as patch:
        patch.setattr(
            Evaluator, "__call__", lambda *x: signal.raise_signal(signal.SIGTERM) or evaluate(*x)
        )
        assert mtf(*train_arguments(tmp_path, text_file, *more)).status == 143
    assert (saved_steps(tmp_path), metrics(tmp_path, "eval_loss")) == ([5], [])
    for _ in range(2):
        train(tmp_path, text_file, *more)
    assert [line["step"] for line in metrics(tmp_path, "eval_loss")] == [*range(5, steps + 1, 5)]
    assert (
        mtf("eval", f"--model_dir={tmp_path}", "--checkpoint=best", ONE).records[0]["step"] == steps
    )
