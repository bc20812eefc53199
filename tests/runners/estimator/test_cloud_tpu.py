"""The real `cloud_tpu_client.Client`, against a service that is a list of answers."""

import functools
import os

import cloud_tpu_client
import oauth2client.client
import pytest

from mtf_lib.cli import launch
from mtf_lib.cluster import cloud_tpu
from mtf_lib.cluster.settings import Cluster
from mtf_lib.compat import cloud
from mtf_lib.compat.tensorflow import tf
from mtf_lib.runners.estimator.estimators import Tpu
from mtf_lib.system.errors import JobError, UserError
from tests.commands import mtf
from tests.runners.estimator.fake_tpu import tpu_system_metadata

ENDPOINTS = [{"ipAddress": "127.0.0.2", "port": 8470}, {"ipAddress": "127.0.0.3", "port": 8470}]
READY = {"state": "READY", "health": "HEALTHY", "networkEndpoints": ENDPOINTS}
LAUNCH = ["launch", "tpu", "--tpu=pod", "--zone=z", "--project=p", "--runner=estimator"]
JOB = ["--", "train", "--model_dir=run"]


class Service:
    """Gives each answer twice, for the state and for the health. The last one stays."""

    def __init__(self, *answers):
        self.answers = [answer for answer in answers for _ in range(2)]

    def projects(self):
        return self

    locations = nodes = projects

    def get(self, name):
        assert name == "projects/p/locations/z/nodes/pod"
        return self

    def execute(self):
        answer = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
        if isinstance(answer, Exception):
            raise answer
        return answer


@pytest.fixture
def serve(monkeypatch):
    """Sets the service's answers and the jobs' statuses. Returns the commands that get run."""

    def install(*answers, statuses=(0,)):
        client = functools.partial(cloud_tpu.make_client, service=Service(*answers))
        ran, statuses = [], iter(statuses)

        def record(commands, stop=None):
            ran.extend(map(str, commands))
            return next(statuses) if stop else 0

        monkeypatch.setattr(cloud_tpu, "make_client", client)
        monkeypatch.setattr(cloud_tpu, "POLL_SECONDS", 0)
        monkeypatch.setattr(launch, "run_together", record)
        return ran

    return install


def test_a_ready_tpu_gives_its_workers(serve):
    serve(READY)
    tpu = Tpu.find(Cluster(tpu="pod", tpu_zone="z", gcp_project="p"))
    assert (tpu.master, tpu.workers[1]) == ("grpc://127.0.0.2:8470", "127.0.0.3:8470")


def test_the_launch_waits_while_the_tpu_is_created(serve):
    ran = serve({"state": "CREATING"}, READY | {"health": "TIMEOUT"}, READY)
    result = mtf(*LAUNCH, *JOB)
    assert result.status == 0
    assert "CREATING" in result.err
    (command,) = ran
    assert command.startswith("TPU_LOAD_LIBRARY=0 ")
    assert command.endswith("--runner=estimator --tpu=pod --tpu_zone=z --gcp_project=p")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ({"state": "PREEMPTED"}, "'pod' is PREEMPTED"),
        (READY | {"health": "UNHEALTHY_MAINTENANCE"}, "still READY and UNHEALTHY_MAINTENANCE"),
        (OSError("403 Forbidden"), "403 Forbidden"),
    ],
)
def test_a_tpu_that_cannot_be_used_is_reported(serve, answer, message):
    ran = serve(answer)
    result = mtf(*LAUNCH, "--wait=0", *JOB)
    assert (result.status, ran) == (1, [])
    assert message in result.err


def test_a_preempted_tpu_is_brought_back_and_the_job_restarted(serve):
    ran = serve(READY, {"state": "PREEMPTED"}, {"state": "CREATING"}, READY, statuses=(1, 0))
    assert mtf(*LAUNCH, "--max_restarts=1", "--on_preemption=recreate 'a b'", *JOB).status == 0
    assert ran == [ran[0], "recreate 'a b'", ran[0]]


def test_a_failed_look_up_is_tried_again_and_a_deleted_tpu_is_brought_back(serve, monkeypatch):
    ran = serve(OSError("<HttpError 503>"), OSError("<HttpError 404>"), READY)
    monkeypatch.setattr(launch, "_LONGEST_PAUSE_SECONDS", 0)
    assert mtf(*LAUNCH, "--max_restarts=5", "--on_preemption=recreate", *JOB).status == 0
    assert ran[0] == "recreate"


def test_a_name_needs_its_zone_and_project():
    with pytest.raises(UserError, match="--tpu_zone and --gcp_project"):
        cloud_tpu.make_client(Cluster(tpu="pod"), Service(READY))


def test_a_named_tpu_may_use_the_vms_credentials(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(oauth2client.client, "NO_GCE_CHECK", "True")
    monkeypatch.setattr(cloud_tpu_client, "Client", lambda *_, **__: None)
    cloud.forbid_cloud()
    cloud_tpu.make_client(Cluster(tpu="pod", tpu_zone="z", gcp_project="p"))
    assert (oauth2client.client.NO_GCE_CHECK, os.environ) == ("False", {})


@pytest.mark.slow
def test_the_cores_are_counted_on_the_workers(monkeypatch):
    server = tf.distribute.Server({"tpu_worker": ["localhost:0"]})
    seen = []
    real = tpu_system_metadata._query_tpu_system_metadata

    def query(*arguments):
        metadata = real(*arguments)
        seen.extend(x.name for x in metadata.devices)
        return metadata

    monkeypatch.setattr(tpu_system_metadata, "_query_tpu_system_metadata", query)
    with pytest.raises(JobError, match="sees no TPU core"):
        Tpu((server.target.removeprefix("grpc://"),)).count_cores()
    assert "/job:worker/replica:0/task:0/device:CPU:0" in seen
