import json
import os
import shlex
import signal
import subprocess
import sys

import pytest
import yaml

from mtf_lib.cli.arguments import build_parser
from mtf_lib.cluster import cloud_tpu, processes
from mtf_lib.cluster.launchers import Gcloud
from mtf_lib.cluster.processes import Command, run_together
from mtf_lib.cluster.settings import Cluster
from tests.commands import ROOT, finish, mtf, wait_for

AWKWARD = '--prompt=it\'s "$HOME" `id`; a\nb * é'
JOB = ["sample", "--model_dir=gs://bucket/a run", AWKWARD]
TPU = ["launch", "tpu", "--tpu=pod", "--zone=z", "--project=p"]

# Each stand-in records its arguments. That of gcloud runs --command in a real shell, as ssh would.
RECORDER = f"""#!{sys.executable}
import json, os, pathlib, signal, subprocess, sys, time
home, name = pathlib.Path(os.environ["HOME"]), os.path.basename(sys.argv[0])
def take(kind, default):
    path = home / kind
    first, *rest = path.read_text().split() or [default] if path.exists() else [default]
    path.write_text(" ".join(rest))
    return first
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
with open(home / "calls", "a") as calls:
    print(json.dumps([name, os.getcwd(), *sys.argv[1:]]), file=calls)
if "describe" in sys.argv:
    print(json.dumps({{"state": take("states", "READY")}}))
elif name == "gcloud":
    sys.exit(subprocess.call(["bash", "-c", sys.argv[-1].removeprefix("--command=")], cwd=home))
elif (status := take("statuses", "0")) == "wait":
    time.sleep(100)
else:
    sys.exit(int(status))
"""


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Puts recording fakes on the PATH, and gives a function that lists one program's calls."""
    for name in "gcloud", "worker-python", "srun", "mtf":
        (tmp_path / name).write_text(RECORDER)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(cloud_tpu, "POLL_SECONDS", 0)
    (tmp_path / "calls").touch()

    def of(name):
        lines = map(json.loads, (tmp_path / "calls").read_text().splitlines())
        return [line[1:] for line in lines if line[0] == name]

    return of


def test_arguments_reach_every_worker_as_text(tmp_path, calls):
    (folder := tmp_path / "it's $here").mkdir()
    (tmp_path / "states").write_text("CREATING")
    launch = [*TPU, "--python=worker-python", f"--workdir={folder}", "--setup=touch set-up"]
    printed = mtf(*launch, "--dry_run", "--", *JOB).out
    assert not calls("gcloud")

    assert mtf(*launch, "--", *JOB).status == 0
    assert (tmp_path / "set-up").exists()
    added = ["--runner=xla", "--coordinator=auto"]
    assert calls("worker-python") == [[str(folder), "-m", "mtf_lib", *JOB, *added]]
    _, _, setup, job = (["gcloud", *call[1:]] for call in calls("gcloud"))
    assert (
        shlex.join(job[:9])
        == "gcloud compute tpus tpu-vm ssh pod --zone=z --project=p --worker=all"
    )
    assert shlex.split(printed) == setup + job


@pytest.mark.parametrize(
    ("statuses", "runs", "status"), [("143 1 0", 3, 0), ("1 1 1 1", 3, 1), ("2 0", 1, 2)]
)
def test_failures_are_restarted_but_bad_input_is_not(tmp_path, calls, statuses, runs, status):
    (tmp_path / "statuses").write_text(statuses)
    assert mtf(*TPU, "--python=worker-python", "--max_restarts=2", "--", *JOB).status == status
    assert len(calls("worker-python")) == runs


def test_a_preempted_tpu_is_reported(tmp_path, calls):
    (tmp_path / "states").write_text("PREEMPTED")
    result = mtf(*TPU, "--python=worker-python", "--", *JOB)
    assert (result.status, calls("worker-python")) == (1, [])
    assert "PREEMPTED" in result.err


def test_stopping_the_launcher_stops_the_workers_and_restarts_nothing(tmp_path, calls, background):
    (tmp_path / "statuses").write_text("wait")
    launcher = background(*TPU, "--python=worker-python", "--max_restarts=3", "--", *JOB)
    wait_for(lambda: calls("worker-python"), launcher)
    launcher.send_signal(signal.SIGINT)
    assert finish(launcher).status == 143
    assert len(calls("worker-python")) == 1


def test_a_script_that_gcloud_repeats_starts_no_second_copy(tmp_path, calls):
    (tmp_path / "statuses").write_text("wait")
    job = Gcloud(Cluster(tpu="pod")).job(JOB, "worker-python", None)
    first = subprocess.Popen(job.arguments)
    wait_for(lambda: calls("worker-python"), first)
    second = subprocess.Popen(job.arguments)
    with pytest.raises(subprocess.TimeoutExpired):
        second.wait(2)
    subprocess.run(job.stop.arguments, check=True)
    assert (first.wait(), second.wait(), len(calls("worker-python"))) == (143, 1, 1)


def test_one_failure_ends_the_rest_and_output_is_labelled(capsys, monkeypatch):
    monkeypatch.setattr(processes, "_GRACE_SECONDS", 1)
    scripts = {
        "a": "import time; time.sleep(1000)",
        "b": "print('result'); raise SystemExit('oops')",
    }
    assert (
        run_together([Command([sys.executable, "-c", x], name) for name, x in scripts.items()]) == 1
    )
    assert tuple(capsys.readouterr()) == ("result\n", "[b] oops\n")


def test_a_local_dry_run_prints_each_hosts_command():
    printed = mtf("launch", "local", "--hosts=2", "--gpus_per_host=2", "--dry_run", "--", *JOB).out
    words = shlex.split(printed)
    first = words[: len(words) // 2]
    second = words[len(words) // 2 :]
    assert (first[0], second[0]) == ("JAX_LOCAL_DEVICE_IDS=0,1", "JAX_LOCAL_DEVICE_IDS=2,3")
    options = build_parser().parse_args(second[4:])
    assert (options.prompt, options.num_hosts, options.host_id) == ([AWKWARD[9:]], 2, 1)


@pytest.mark.parametrize(
    ("script", "program", "before", "after"),
    [
        ("local_cluster.sh", "mtf", ["launch", "local"], []),
        ("tpu_pod.sh", "mtf", ["launch", "tpu"], []),
        ("slurm.sh", "srun", ["--kill-on-bad-exit=1", "mtf"], ["--coordinator=auto"]),
    ],
)
def test_the_scripts_pass_arguments_on_unchanged(calls, script, program, before, after):
    subprocess.run([ROOT / "launch" / script, *JOB], check=True)
    assert calls(program)[0][1:] == [*before, *JOB, *after]


def test_the_jobset_runs_a_valid_command_on_each_host_of_its_slice():
    manifest = yaml.safe_load((ROOT / "launch/gke_jobset.yaml").read_text())
    job = manifest["spec"]["replicatedJobs"][0]["template"]["spec"]
    (container,) = job["template"]["spec"]["containers"]
    options = build_parser().parse_args(container["args"])
    chips = job["parallelism"] * container["resources"]["limits"]["google.com/tpu"]
    assert (options.coordinator, options.mesh, chips) == ("auto", "batch:4,model:4", 16)
