"""Real processes on loopback."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from mtf_lib.cluster.launchers import _free_port
from tests.commands import (
    finish,
    logged_lines,
    losses,
    metrics,
    mtf,
    saved_steps,
    slow,
    spawn,
    train,
    train_arguments,
    wait_for,
)

MESH = "--mesh=batch:2,model:2"


def on_two_hosts(*arguments):
    """Runs an `mtf` command as two processes, and expects it to succeed with host 1 silent."""
    result = finish(spawn("launch", "local", "--hosts=2", "--", *arguments))
    assert result.status == 0, result.err
    assert "[host 1]" not in result.err
    return result


def test_two_hosts_match_one_and_each_resumes_the_other(tmp_path, text_file, trained_run):
    assert (
        "[host 0] Trained 3"
        in on_two_hosts(*train_arguments(tmp_path, text_file, MESH, "--steps=3")).err
    )
    train(tmp_path, text_file, "--mesh=batch:1", "--steps=6")
    on_two_hosts(
        *train_arguments(
            tmp_path,
            text_file,
            "--mesh=model:2,batch:2",
            "--eval_data",
            text_file,
            "--layout=batch:model,heads:batch,vocab:batch",
        )
    )
    np.testing.assert_allclose(losses(tmp_path), losses(trained_run), rtol=1e-5)

    (expected,) = mtf("eval", f"--model_dir={trained_run}", f"--data={text_file}", MESH).records
    (actual,) = metrics(tmp_path, "eval_loss")
    assert (actual["eval_loss"], actual["eval_tokens"]) == pytest.approx(
        (expected["loss"], expected["tokens"]), rel=1e-5
    )


@pytest.mark.slow
def test_a_pipeline_across_hosts_matches_one_device_and_resumes(tmp_path, text_file):
    deep = "--gin_param=num_layers=4", "--gin_param=Stack.stage_rounds=2"
    whole = train(tmp_path / "whole", text_file, *deep, "--mesh=batch:1")
    for steps in 4, 10:
        where = "--mesh=stage:2,batch:2", f"--steps={steps}"
        on_two_hosts(*train_arguments(tmp_path / "staged", text_file, *deep, *where))
    np.testing.assert_allclose(losses(tmp_path / "staged"), losses(whole), rtol=1e-4)


WHOLE_VARIABLES = """
import sys, numpy as np, mtf_lib
from mtf_lib.api import runtime
from mtf_lib.cluster.settings import Cluster
runtime.Cluster = lambda: Cluster(sys.argv[1], 2, int(sys.argv[2]))  # As Slurm would tell it.
def fn(x):
    return x * mtf_lib.weight(x.mesh, "w", x.shape.dims, mtf_lib.Normal(1))
with mtf_lib.Runtime("a:2", "rows:a") as devices:
    product = devices.run(fn, {"x": ("rows", np.ones(4))})
    assert product.all() and np.array_equal(devices.variables()["w"], product)
"""


@pytest.mark.slow
def test_each_host_gets_whole_variables():
    address = f"127.0.0.1:{_free_port()}"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, "-c", WHOLE_VARIABLES, address]
    hosts = [subprocess.Popen([*command, str(host)], env=environment) for host in range(2)]
    assert [finish(host).status for host in hosts] == [0, 0]


@pytest.mark.slow
def test_sampling_across_hosts_prints_each_result_once(trained_run):
    sample = ["sample", f"--model_dir={trained_run}", "--json", "--prompt=1", "--prompt=2 and"]
    sample += ["--max_new_tokens=8", MESH]
    assert on_two_hosts(*sample).records == mtf(*sample).records


@pytest.mark.slow
def test_each_host_writes_only_its_own_slices(tmp_path, text_file):
    on_two_hosts(*train_arguments(tmp_path, text_file, "--mesh=model:2", "--steps=0"))
    first, second = (x.stat().st_size for x in sorted(tmp_path.glob("checkpoints/*/model.data*")))
    assert 0.8 * first < second < first < 2 * 4 * 8496 * 0.6


@pytest.fixture
def two_trainers(tmp_path, text_file, background):
    """Gives a function that starts an endless run on two hosts, and waits until it logs."""

    def start(*more):
        joining = [f"--coordinator=127.0.0.1:{_free_port()}", "--num_hosts=2", "--host_timeout=15"]
        arguments = train_arguments(tmp_path, text_file, MESH, "--steps=1000000", *joining, *more)
        hosts = [background(*arguments, f"--host_id={n}") for n in range(2)]
        wait_for(lambda: logged_lines(tmp_path) > 3, *hosts)
        return hosts

    return start


@pytest.mark.parametrize(
    ("host", "number"),
    [slow(1, signal.SIGTERM), slow(0, signal.SIGINT)],
)
def test_a_signal_to_one_host_makes_all_save_at_one_step(two_trainers, tmp_path, host, number):
    hosts = two_trainers("--save_every=0")
    hosts[host].send_signal(number)
    results = [finish(process) for process in hosts]
    assert [result.status for result in results] == [128 + number] * 2
    assert saved_steps(tmp_path) == [logged_lines(tmp_path)]
    assert f"saved step {logged_lines(tmp_path)}" in results[0].err


@pytest.mark.parametrize(
    ("lost", "number"),
    [
        slow(0, signal.SIGKILL),
        slow(1, signal.SIGSTOP),
        slow(1, signal.SIGKILL),
        slow(0, signal.SIGSTOP),
    ],
)
def test_a_killed_or_hung_host_ends_the_other(two_trainers, lost, number):
    hosts = two_trainers()
    hosts[lost].send_signal(number)
    result = finish(hosts[1 - lost], timeout=90)
    if (lost, number) == (0, signal.SIGKILL):  # JAX notices this first, and aborts.
        assert result.status != 0
        assert "another task died" in result.err or "host 0" in result.err
    else:
        assert result.status == 1, result.err
        assert "host" in result.err.splitlines()[-1].lower(), result.err
    assert "Traceback" not in result.err


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        slow("nowhere.txt", 2, "nowhere.txt does not exist"),
        slow("other.txt", 2, "differ in their training data"),
        slow("stuck.gin", 1, "No progress"),
    ],
)
def test_trouble_on_one_host_ends_both_with_its_message(
    tmp_path, text_file, background, name, status, message
):
    (tmp_path / "other.txt").write_text("Another text.")
    (tmp_path / "stuck.gin").write_text("import stuck")
    (tmp_path / "stuck.py").write_text(
        "import time, mtf_lib.data.rows as x; x.DocumentRows.__init__ = lambda *_: time.sleep(999)"
    )
    joining = [
        f"--coordinator=127.0.0.1:{_free_port()}",
        "--num_hosts=2",
        MESH,
        "--stall_timeout=30",
    ]
    data_arguments = [text_file, f"--gin_file={name}"] if name.endswith(".gin") else [name]
    hosts = [
        background(*train_arguments("run", *rest, *joining, f"--host_id={n}"), cwd=tmp_path)
        for n, rest in enumerate([[text_file], data_arguments])
    ]
    for result in map(finish, hosts):
        assert result.status == status
        assert message in result.err
