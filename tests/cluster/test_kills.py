"""Jobs that are killed again and again end with the weights of an undisturbed run."""

import os
import random
import signal
import time

import pytest

from mtf_lib.checkpoint.reading import all_checkpoints
from mtf_lib.cluster.launchers import _free_port
from tests.commands import (
    finish,
    logged_lines,
    losses,
    metrics,
    saved_bytes,
    train_arguments,
    wait_for,
)

pytestmark = pytest.mark.slow
KILLS = int(os.environ.get("KILLS_OF_EACH_JOB", 50))
STEPS_BETWEEN_KILLS = 8


@pytest.mark.parametrize("job", ["pretraining", "lora", "grpo", "pipeline"])
def test_kills_at_any_moment_change_nothing(job, tmp_path, text_file, tuning, background):
    more = f"--steps={KILLS * 2 * STEPS_BETWEEN_KILLS}", "--save_every=3"

    def start(run):
        """One process, or the two hosts of the pipeline."""
        if job == "pretraining":
            own = "--mesh=batch:2,model:2", "--eval_every=10", "--holdout=0.05"
            return [background(*train_arguments(run, text_file, *more, *own))]
        if job == "lora":
            return [background(*tuning("sft", run, *more, "--lora=2", "--weights=int8"))]
        if job == "grpo":
            return [background(*tuning("grpo", run, *more))]
        joining = f"--coordinator=127.0.0.1:{_free_port()}", "--num_hosts=2", "--mesh=stage:2"
        arguments = train_arguments(run, text_file, *more, *joining, "--gin_param=num_layers=2")
        return [background(*arguments, f"--host_id={n}") for n in range(2)]

    def run_to_the_end(run):
        for result in [finish(process, timeout=900) for process in start(run)]:
            assert result.status == 0, result.err

    calm, killed, draws = tmp_path / "calm", tmp_path / "killed", random.Random(0)

    def is_saving():
        return not all(checkpoint.complete for checkpoint in all_checkpoints(str(killed))[-1:])

    run_to_the_end(calm)
    during_a_save, start_up_seconds = 0, 5.0
    for number in range(KILLS):
        began, before = time.monotonic(), logged_lines(killed)
        processes = start(killed)
        if number % 3 == 0:
            time.sleep(start_up_seconds * draws.uniform(0.3, 0.95))
        else:
            goal = before + draws.randint(1, STEPS_BETWEEN_KILLS)
            wait_for(lambda goal=goal: logged_lines(killed) >= goal, *processes)
            start_up_seconds = min(
                time.monotonic() - began, start_up_seconds if number > 2 else 999
            )
        if number % 3 == 1:
            wait_for(is_saving, *processes, pause=0)
        for process in draws.sample(processes, len(processes)):
            process.kill()
        assert -signal.SIGKILL in [finish(process).status for process in processes]
        during_a_save += is_saving()
    run_to_the_end(killed)
    print(f"{job}: {during_a_save} of {KILLS} kills left a partial checkpoint")
    assert saved_bytes(killed) == saved_bytes(calm)
    assert losses(killed) == losses(calm)
    assert metrics(killed, "eval_loss") == metrics(calm, "eval_loss")
