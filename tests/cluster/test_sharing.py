"""How a job's hosts share GPUs, storage and the work of watching each other."""

import threading
import time
from types import SimpleNamespace

import pytest
import yaml

from mtf_lib.cluster import lease, slurm
from mtf_lib.cluster.launchers import local_commands
from mtf_lib.cluster.settings import Cluster
from mtf_lib.compat.tensorflow import tf
from mtf_lib.data.readers.listing import file_identities, paths_of
from mtf_lib.runners.xla import distributed
from mtf_lib.system import files
from tests.cluster.test_many_hosts import on_two_hosts
from tests.commands import ROOT, TINY, mtf, train_arguments

EIGHT = "0,1,2,3,4,5,6,7"


@pytest.mark.parametrize(
    ("visible", "tasks", "local_id", "more", "expected"),
    [
        (EIGHT, "8(x2)", 5, {}, [5]),
        (EIGHT, "1(x2)", 0, {}, list(range(8))),
        (EIGHT, "8,2(x3)", 1, {}, [4, 5, 6, 7]),
        ("0", "8(x2)", 5, {}, [0]),
        ("2,3", "2(x2)", 1, {"SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
        ("", "8(x2)", 5, {}, None),
        (EIGHT, "8(x2)", 5, {"JAX_LOCAL_DEVICE_IDS": "3"}, None),
    ],
)
def test_a_slurm_task_gets_its_share_of_the_gpus(
    visible, tasks, local_id, more, expected, monkeypatch
):
    environment = {"CUDA_VISIBLE_DEVICES": visible, "SLURM_STEP_TASKS_PER_NODE": tasks}
    environment |= {"SLURM_LOCALID": str(local_id), "SLURM_NODEID": "1"} | more
    assert slurm.own_gpus(environment) == expected
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert distributed._initialize_options("auto", Cluster()).get("local_device_ids") == expected


def test_a_lone_local_host_gets_only_its_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    (command,) = local_commands(["train"], hosts=1, gpus_per_host=2)
    assert command.environment == {"CUDA_VISIBLE_DEVICES": "4,5"}


def test_every_command_leaves_the_gpus_to_jax(monkeypatch):
    calls = []
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda *given: calls.append(given))
    mtf("plan", *TINY, "--topology=v9-8")
    mtf("export", "--model_dir=nowhere", "--output=nothing")
    assert calls == [([], "GPU")] * 2


def test_gke_pods_keep_their_workload_identity():
    manifest = yaml.safe_load((ROOT / "launch/gke_jobset.yaml").read_text())
    pod = manifest["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
    assert "hostNetwork" not in pod and pod["serviceAccountName"]


def test_a_lease_waits_longer_on_a_slow_store(tmp_path, monkeypatch):
    clock = iter([0.0, 2.0])
    pauses = []
    monkeypatch.setattr(
        lease, "time", SimpleNamespace(monotonic=clock.__next__, sleep=pauses.append)
    )
    with lease.Lease(str(tmp_path)):
        assert pauses == [6.0]


def test_remote_files_are_asked_about_together(tmp_path, monkeypatch):
    for n in range(4):
        (tmp_path / f"{n}.txt").write_text("a")
    stat = files.stat
    all_four = threading.Barrier(4, timeout=30)

    def meeting(path):
        if path.endswith(".txt"):
            all_four.wait()
        return stat(path)

    monkeypatch.setattr(files, "stat", meeting)
    monkeypatch.setattr(files, "allow_cloud", lambda: None)
    assert len(set(file_identities(paths_of(f"file://{tmp_path}")))) == 4


class Store:
    """The coordinator's store, which counts the bytes that hosts read from it."""

    def __init__(self):
        self.values = {}
        self.read = 0

    def key_value_set(self, key, value, allow_overwrite=False):
        self.values[key] = value

    def blocking_key_value_get(self, key, _):
        while key not in self.values:
            time.sleep(0.001)
        self.read += len(self.values[key])
        return self.values[key]

    def key_value_dir_get(self, folder):
        found = [item for item in list(self.values.items()) if item[0].startswith(folder)]
        self.read += sum(len(text) for _, text in found)
        return found

    def key_value_delete(self, _):
        pass


def test_the_hosts_traffic_grows_no_faster_than_their_number(monkeypatch):
    monkeypatch.setattr(distributed, "_HEARTBEAT_SECONDS", 3600)
    monkeypatch.setattr(distributed, "time", SimpleNamespace(monotonic=lambda: 1.0))

    def bytes_read(count):
        store = Store()
        hosts = []
        for index in range(count):
            state = SimpleNamespace(process_id=index, num_processes=count, client=store)
            monkeypatch.setattr(distributed, "global_state", state)
            hosts.append(distributed.DistributedHosts(Cluster(host_timeout=10**6)))
        for host in hosts * 2:
            host._beat()
        answers = []
        threads = [
            threading.Thread(target=lambda x=x: answers.append(x.largest("pace", [x.index % 4, 1])))
            for x in hosts
        ]
        for thread in threads:
            thread.start()
        for thread, host in zip(threads, hosts, strict=True):
            thread.join()
            host._has_left.set()
        assert answers == [[3, 1]] * count
        return store.read

    assert bytes_read(33) <= 8.1 * bytes_read(5)


@pytest.mark.slow
def test_hosts_with_copies_of_the_same_weights_each_save_half(tmp_path, text_file):
    on_two_hosts(*train_arguments(tmp_path, text_file, "--mesh=batch:2", "--steps=2"))
    first, second = (x.stat().st_size for x in tmp_path.glob("checkpoints/*2/model.data-*"))
    assert first == pytest.approx(second, rel=0.1)
