"""Searching for settings: with made-up training, and through the command."""

import json
import math
from pathlib import Path

import pytest

from mtf_lib import JobError, UserError
from mtf_lib.tools.sweep.page import sweep_page
from mtf_lib.tools.sweep.search import Goal, Search
from mtf_lib.tools.sweep.space import read_space
from mtf_lib.tools.sweep.trials import COMPLETE, FAILED, STOPPED, SweepFolder, Trial
from tests.commands import mtf, saved_bytes, train_arguments, wait_for

optuna = pytest.importorskip("optuna")
GOAL = Goal("loss", maximize=False)
SPACE = ["rate=log:1e-4..1.0", "kind='a|b'|'<i>'"]


class Killed(BaseException):
    pass


def swept(path, trials=25, evaluations=math.inf, vary=SPACE, goal=GOAL):
    """The best rate is 0.01, and one above 0.5 diverges. It is killed after some evaluations."""

    def train(run, bindings, should_stop):
        nonlocal evaluations
        rate = float(bindings[0].partition("=")[2])
        if rate > 0.5:
            raise JobError("The loss is non-finite.")
        Path(run).mkdir(exist_ok=True)
        log = Path(run, "metrics.jsonl")
        for step in range(len(log.read_text().splitlines()) + 1 if log.exists() else 1, 5):
            line = {"step": step, "eval_loss": (math.log10(rate) + 2) ** 2 + 1 / step}
            with log.open("a") as file:
                print(json.dumps(line), file=file)
            evaluations -= 1
            if evaluations == 0:
                raise Killed
            if should_stop(line):
                return

    path.mkdir(exist_ok=True)
    folder = SweepFolder(str(path))
    Search(folder, vary, goal, seed=0).run(trials, train, lambda _: None)
    return folder.trials()


def test_it_finds_a_good_rate_and_stops_poor_trials(tmp_path):
    trials = swept(tmp_path)
    assert 0.005 < GOAL.ranked(trials)[0].values["rate"] < 0.02
    assert sum(x.state != FAILED for x in trials) == 25
    assert {x.values["kind"] for x in trials} == {"'a|b'", "'<i>'"}
    stopped = [x for x in trials if x.state == STOPPED]
    assert len(stopped) > 5
    assert all(len(x.curve) < 4 and GOAL.of(x) > GOAL.of(GOAL.ranked(trials)[0]) for x in stopped)
    assert all((x.state == FAILED) == (x.values["rate"] > 0.5) for x in trials)
    page = sweep_page(trials, GOAL)
    assert page.count("<polyline") == 25
    assert "<i>" not in page


def test_kills_change_no_trial(tmp_path):
    for evaluations in 1, 3, 4, 2, 5, 1, 1:
        with pytest.raises(Killed):
            swept(tmp_path / "killed", 12, evaluations)
    assert swept(tmp_path / "killed", 12) == swept(tmp_path / "whole", 12)


def test_what_no_trial_can_mend_ends_the_sweep(tmp_path):
    with pytest.raises(UserError, match=r"5 trials in a row have failed\. The loss"):
        swept(tmp_path, vary=["rate=0.6..0.9"])
    with pytest.raises(UserError, match=r"gives no 'los'.*'loss'"):
        swept(tmp_path, goal=Goal("los", False))
    assert swept(tmp_path, 1)[-1].state == COMPLETE


def test_a_folder_keeps_its_settings_and_others_files(tmp_path):
    folder = SweepFolder(str(tmp_path))
    (tmp_path / "best.gin").write_text("mine")
    with pytest.raises(UserError, match="holds files, and no sweep"):
        folder.check_is_ours()
    folder.begin({"steps": 1})
    folder.save(Trial(0, {}, FAILED))
    folder.begin({"steps": 2})
    folder.save(Trial(1, {}))
    with pytest.raises(UserError, match="began with --steps 2"):
        folder.begin({"steps": 3})


def test_the_forms_of_a_space():
    kinds = optuna.distributions
    assert read_space(
        optuna, ["a = 1..4", "b=0..1.0", "s/C.d=log: 8 .. 64", "e=[1, 2] | @F()"]
    ) == {
        "a": kinds.IntDistribution(1, 4),
        "b": kinds.FloatDistribution(0, 1),
        "s/C.d": kinds.IntDistribution(8, 64, log=True),
        "e": kinds.CategoricalDistribution(["[1, 2]", "@F()"]),
    }
    for bad in (
        ["a"],
        ["a=1,2"],
        ["=1|2"],
        ["a=2..1"],
        ["a=log:0..1"],
        ["a=0..1e999"],
        ["a=1|2"] * 2,
    ):
        with pytest.raises(UserError, match="--vary"):
            read_space(optuna, bad)


@pytest.mark.slow
def test_the_command_loses_nothing_when_it_is_killed(tmp_path, text_file, background):
    def command(name):
        more = "--holdout=0.2", "--steps=300", "--eval_every=100", "--save_every=100", "--trials=5"
        _, *flags = train_arguments(tmp_path / name, text_file, "--mesh=batch:1", *more)
        return "sweep", *flags, "--vary=learning_rate=log:0.01..10.0"

    process = background(*command("killed"))
    wait_for((tmp_path / "killed/trial-0001/checkpoints/step-00000100").exists, process)
    process.kill()
    process.wait()
    first = (tmp_path / "killed/trial-0000/metrics.jsonl").read_text()
    (resumed,), (whole,) = (mtf(*command(name)).records for name in ("killed", "whole"))
    assert (tmp_path / "killed/trial-0000/metrics.jsonl").read_text() == first
    killed, undisturbed = (SweepFolder(f"{tmp_path}/{x}").trials() for x in ("killed", "whole"))
    assert killed == undisturbed
    assert saved_bytes(resumed["run"]) == saved_bytes(whole["run"])
    assert resumed["bindings"][0] in (tmp_path / "killed/best.gin").read_text()
    print([(x.state, x.values, x.curve) for x in killed])
