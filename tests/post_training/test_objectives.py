"""Each objective, by its command: under any layout, resumed, and with LoRA."""

import json
import math

import numpy as np
import pytest

import mtf_lib
from mtf_lib.checkpoint.reading import checkpoints
from mtf_lib.config.configuration import Configuration
from tests.cluster.test_many_hosts import on_two_hosts
from tests.commands import (
    logged_lines,
    losses,
    metrics,
    mtf,
    saved_bytes,
    saved_steps,
    slow,
    wait_for,
)
from tests.exchange.runs import succeed
from tests.post_training.templates import says

MESH = "--mesh=batch:2,model:2", "--gin_param=Update.microbatches=2"
TIMINGS = {"tokens_per_second", "examples_per_second", "input_wait", "flop_utilization", "seconds"}


@pytest.fixture(scope="module")
def tuned(tuning, tmp_path_factory):
    """Gives an objective's run on one device. Do not change it."""
    runs = {}

    def run(objective):
        if objective not in runs:
            runs[objective] = tmp_path_factory.mktemp("tuned") / objective
            succeed(*tuning(objective, runs[objective]))
        return runs[objective]

    return run


def samples(run):
    path = run / "training_samples.jsonl"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def assert_alike(run, expected):
    assert len(metrics(run)) == 3
    for ours, theirs in zip(metrics(run), metrics(expected), strict=True):
        figures = {name: x for name, x in theirs.items() if name not in TIMINGS}
        assert {name: ours[name] for name in figures} == pytest.approx(figures, rel=1e-4, abs=1e-5)
    assert samples(run) == samples(expected)


@pytest.mark.parametrize("objective", [slow("sft"), "dpo", slow("reward"), "grpo"])
def test_a_mesh_with_microbatches_changes_nothing(tuning, tuned, tmp_path, objective):
    succeed(*tuning(objective, tmp_path, *MESH))
    assert_alike(tmp_path, tuned(objective))


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["sft", "dpo", "reward", "grpo"])
@pytest.mark.parametrize("more", [[], ["--lora=2"]], ids=["whole", "lora"])
def test_two_hosts_change_nothing(tuning, tmp_path, objective, more):
    more = [*more, f"--eval_data={tuning.files[objective]}"]
    succeed(*tuning(objective, tmp_path / "one", *more))
    on_two_hosts(*tuning(objective, tmp_path / "two", *more, *MESH))
    assert_alike(tmp_path / "two", tmp_path / "one")
    (ours,), (expected,) = (metrics(tmp_path / x, "eval_loss") for x in ("two", "one"))
    assert ours == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_dpo_begins_at_its_reference_and_learns(tuning, tuned):
    first, _, last = metrics(tuned("dpo"))
    assert (first["loss"], first["margin"]) == pytest.approx((math.log(2), 0), abs=1e-5)
    assert last["margin"] > 0
    data = f"--data={tuning.files['dpo']}"
    (result,) = mtf("eval", f"--model_dir={tuned('dpo')}", data, "--mesh=batch:1").records
    assert (result["examples"], result["accuracy"]) == (8, 1)


def test_under_lora_the_reference_is_no_second_copy(tuning, tmp_path):
    succeed(*tuning("dpo", tmp_path, "--lora=2"))
    assert losses(tmp_path)[0] == pytest.approx(math.log(2), abs=1e-5)
    assert losses(tmp_path)[-1] < losses(tmp_path)[0]
    assert not [x.name for x in tmp_path.iterdir() if x.name in ("reference", "lora_base")]
    assert not [x for x in checkpoints(str(tmp_path))[-1].shapes if "reference" in x]


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["--lora=2"], ["--lora=2", "--weights=int8"]])
def test_dpo_goes_on_from_sft_and_resumes(tuning, tmp_path, more):
    succeed(*tuning("sft", tmp_path / "sft", *more, "--gin_param=learning_rate=0.05"))
    refused = mtf(*tuning("dpo", tmp_path / "sft", *more, "--steps=6"))
    assert "are the wrong reference for DPO" in refused.err

    more = [*more, f"--init_from={tmp_path}/sft"]
    succeed(*tuning("dpo", tmp_path / "straight", *more))
    assert losses(tmp_path / "straight")[0] == pytest.approx(math.log(2), abs=1e-5)
    succeed(*tuning("dpo", tmp_path / "resumed", *more, "--steps=1"))
    succeed("train", f"--model_dir={tmp_path}/resumed", "--steps=3", "--mesh=batch:1")
    assert saved_bytes(tmp_path / "resumed") == saved_bytes(tmp_path / "straight")


@pytest.mark.slow
def test_a_trainer_takes_a_lambda_and_its_run_opens(chat_run, tmp_path):
    config = Configuration(base=str(chat_run))
    reward = lambda completion_ids: [ids[0] / 400 for ids in completion_ids]  # noqa: E731
    objective = mtf_lib.parts.GRPO(rewards=[reward], max_new_tokens=1, beta=0.01)
    settings = {"objective": objective, "vocab": chat_run, "batch_size": 32}
    data = {"prompt": [says("Hi")]}
    with mtf_lib.Trainer(config.model(config.vocabulary()), tmp_path, **settings) as trainer:
        (line,) = trainer.train(data, 2, init_from=chat_run)
        assert line["kl"] > 0 < line["reward"] < 1
        assert trainer.evaluate(data)["examples"] == 1
    with mtf_lib.Predictor(tmp_path, max_new_tokens=1) as predictor:
        assert isinstance(predictor.chat("Hi"), str)


def test_grpo_logs_its_rounds(tuned):
    for line in metrics(tuned("grpo")):
        assert line["reward"] < 0 < line["reward_deviation"]
        assert 1 <= line["completion_length"] <= 6
        assert 0 < line["entropy"] < math.log(400)
    shown = samples(tuned("grpo"))
    assert {x["step"] for x in shown} == {1, 2, 3}
    assert len({x["completion"] for x in shown}) > 6


@pytest.mark.slow
def test_grpo_compiles_nothing_after_its_first_round(tuning, tmp_path, monkeypatch):
    from jax import monitoring

    rounds = []

    def note(event, *_, **__):
        if event.endswith("backend_compile_duration") and (tmp_path / "config.gin").exists():
            rounds.append(logged_lines(tmp_path))

    monitoring.register_event_duration_secs_listener(note)
    succeed(*tuning("grpo", tmp_path, "--steps=6", "--gin_param=GRPO.temperature=0.9"))
    assert set(rounds) == {0}


@pytest.mark.slow
def test_grpo_that_is_killed_resumes_bit_for_bit(tuning, tmp_path, background):
    more = "--steps=60", "--save_every=4", "--gin_param=GRPO.beta=0.1"
    straight = background(*tuning("grpo", tmp_path / "straight", *more))
    killed = background(*tuning("grpo", tmp_path / "killed", *more))
    wait_for(lambda: logged_lines(tmp_path / "killed") >= 10, killed)
    killed.kill()
    killed.wait()
    assert 0 < saved_steps(tmp_path / "killed")[-1] < 60
    assert background(*tuning("grpo", tmp_path / "killed", *more)).wait() == straight.wait() == 0
    assert saved_bytes(tmp_path / "killed") == saved_bytes(tmp_path / "straight")
    assert losses(tmp_path / "killed") == losses(tmp_path / "straight")
    assert samples(tmp_path / "killed") == samples(tmp_path / "straight")


def test_a_reward_that_raises_names_its_prompt_and_loses_nothing(tuning, tmp_path):
    arguments = [x for x in tuning("grpo", tmp_path) if not x.startswith("--reward")]
    result = mtf(*arguments, "--reward=tests.post_training.rewards.raises_later")
    assert result.status != 0
    assert "The reward raises_later fails on the prompt '" in result.err
    assert "grpo.jsonl, line" in result.err and "KeyError: 'no answer'" in result.err
    assert saved_steps(tmp_path)[-1] == 2


@pytest.mark.slow
def test_a_reward_model_rewards_grpo(tuning, tuned, tmp_path):
    runs = tmp_path / "one", tmp_path / "mesh"
    succeed(*tuning("grpo", runs[0], f"--reward={tuned('reward')}"))
    succeed(*tuning("grpo", runs[1], f"--reward={tuned('reward')}", *MESH))
    for ours, expected in zip(*map(metrics, runs), strict=True):
        assert ours["rewards.model"] == pytest.approx(expected["rewards.model"], abs=1e-4)
        assert ours["reward"] == pytest.approx(ours["rewards.model"] + ours["rewards.near_wanted"])
    assert np.ptp([x["rewards.model"] for x in metrics(runs[0])]) > 0


@pytest.mark.parametrize(
    ("objective", "more", "message"),
    [
        ("grpo", ["--gin_param=batch_size=6"], "must be a multiple of GRPO.group_size"),
        ("grpo", ["--reward=nowhere.reward"], "--reward nowhere.reward is neither"),
        ("grpo", ["--max_new_tokens=200"], "share a row of sequence_length"),
        ("dpo", ["--reward=a.b"], "are for --objective grpo"),
        ("dpo", ["--gin_param=DPO.loss='kto'"], "DPO.loss"),
    ],
)
def test_a_wrong_setting_is_named(tuning, tmp_path, objective, more, message):
    result = mtf(*tuning(objective, tmp_path, *more))
    assert (result.status, message in result.err) == (2, True), result.err
