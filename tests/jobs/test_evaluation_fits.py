"""Evaluation, scoring and decoding fit wherever training does, and cost no trained step."""

import json

import jax
import pytest

from mtf_lib.cluster.hardware import Hardware
from mtf_lib.core.layout import Placement
from mtf_lib.jobs.evaluation.evaluator import Evaluator
from mtf_lib.jobs.steps import evaluation_step, scoring_step
from mtf_lib.planning.estimate import estimate
from mtf_lib.runners.xla.executable import Executable
from mtf_lib.runners.xla.runner import XlaRunner
from tests.commands import TINY, metrics, mtf, saved_steps, train, train_arguments
from tests.jobs.test_more_splits import batches
from tests.meshes import assert_same, make_runner, tiny_model, train_steps

ONE = "--mesh=batch:1"


@pytest.mark.parametrize("failing", [2, 4])
def test_an_evaluation_that_runs_out_of_memory_is_named_and_its_step_is_saved(
    tmp_path, text_file, monkeypatch, failing
):
    call, evaluate, saved_before = Executable.__call__, Evaluator.__call__, []

    def call_or_fail(self, *arguments):
        if self.program.name == "evaluation" and 2 * len(saved_before) == failing:
            raise jax.errors.JaxRuntimeError("INTERNAL: YNNPACK operation failed: error")
        return call(self, *arguments)

    more = ONE, "--holdout=0.02", "--eval_every=2", "--save_every=0", "--steps=6"
    with monkeypatch.context() as patch:
        patch.setattr(Executable, "__call__", call_or_fail)
        patch.setattr(
            Evaluator,
            "__call__",
            lambda *x: saved_before.append(saved_steps(tmp_path)) or evaluate(*x),
        )
        result = mtf(*train_arguments(tmp_path, text_file, *more))
    assert result.status == 2 and "evaluation step does not fit" in result.err
    assert (saved_before[0], saved_steps(tmp_path)[-1]) == ([2], failing)
    train(tmp_path, text_file, *more)
    assert [line["step"] for line in metrics(tmp_path, "eval_loss")] == [2, 4, 6]


@pytest.fixture
def compiled(monkeypatch):
    """The name and the rows of each step, as it is compiled or started."""
    events, compile_ = [], XlaRunner.compile

    def note(self, step):
        events.append((step.name, max(x.shape.to_integer_list[:1] for x in step.inputs.values())))
        return compile_(self, step)

    monkeypatch.setattr(XlaRunner, "compile", note)
    return events


@pytest.mark.slow
def test_all_take_a_microbatch_and_are_compiled_before_training(tmp_path, pairs_file, compiled):
    more = ONE, "--holdout=0.3", "--eval_decode", "--steps=1", "--gin_param=Update.microbatches=4"
    train(tmp_path, pairs_file, *more)
    assert compiled[1:4] == [("evaluation", [1]), ("sampling", [1]), ("training", [4])]
    for command in "score", "sample":
        compiled.clear()
        assert mtf(command, f"--model_dir={tmp_path}", f"--input={pairs_file}", ONE).status == 0
        assert {tuple(rows) for _, rows in compiled} == {(1,)}


def test_rows_longer_than_those_of_training_come_fewer_at_a_time(tmp_path, pairs_run, compiled):
    (tmp_path / "a.tsv").write_text(f"{'long ' * 12}\tone\n" * 4)
    assert mtf("score", f"--model_dir={pairs_run}", f"--input={tmp_path}/a.tsv", ONE).status == 0
    assert compiled == [("scoring", [1])]


@pytest.mark.parametrize("make", [evaluation_step, scoring_step])
def test_large_logits_are_never_all_held(make):
    step = make(tiny_model(vocab_size=2**15, max_length=1024), Placement(), 8, 1024)
    assert estimate(step, Hardware.named("a100-1")).bytes < 8 * 1024 * 2**15 * 4 / 3


@pytest.mark.parametrize("make", [evaluation_step, scoring_step])
def test_chunks_on_a_mesh_give_what_whole_logits_do(make):
    def results(mesh, chunks):
        runner, model = make_runner(mesh), tiny_model(layers=1, loss_chunks=chunks)
        return train_steps(runner, make(model, runner.placement, 8, 8), [next(batches(model))])

    assert_same(results("batch:2,model:2", 4), results("", 1))


def test_a_plan_has_the_evaluation():
    sizes = (
        "d_model=8",
        "d_ff=8192",
        "batch_size=256",
        "sequence_length=128",
        "Update.microbatches=8",
    )
    result = mtf("plan", *TINY, *(f"--gin_param={x}" for x in sizes), ONE, "--json")
    plan = json.loads(result.out)
    assert 32 * 128 * 8192 * 4 < plan["evaluation"]["bytes_per_device"] < plan["bytes_per_device"]
