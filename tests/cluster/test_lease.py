import json
import subprocess
import sys

import pytest

from mtf_lib.cluster import lease
from mtf_lib.cluster.lease import Lease
from mtf_lib.system.errors import UserError
from tests.commands import mtf, train_arguments


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Shortens the lease's timers."""
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 2)


def leave_behind(folder, **changes):
    """Writes the lease file of a trainer that did not remove it, with some fields changed."""
    with Lease(str(folder)):
        record = json.loads((folder / "lease.json").read_text())
    (folder / "lease.json").write_text(json.dumps(record | changes))


def test_a_second_trainer_is_refused(tmp_path, text_file):
    with Lease(str(tmp_path)):
        result = mtf(*train_arguments(tmp_path, text_file, "--mesh=batch:1"))
        assert result.status == 2
        assert "already running" in result.err
    assert not list(tmp_path.iterdir())


def test_a_live_holder_on_another_machine_is_respected(tmp_path, monkeypatch):
    with Lease(str(tmp_path)):
        monkeypatch.setattr(lease, "_process_space", lambda: "another machine")
        with pytest.raises(UserError, match="already running"), Lease(str(tmp_path)):
            pass


def test_a_silent_holder_on_another_machine_is_replaced(tmp_path):
    leave_behind(tmp_path, process_space="another machine")
    with Lease(str(tmp_path)):
        assert "another machine" not in (tmp_path / "lease.json").read_text()


def test_a_dead_holder_on_this_machine_is_replaced_without_waiting(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 10**6)
    with subprocess.Popen([sys.executable, "-c", ""]) as dead:
        leave_behind(tmp_path, pid=dead.pid)
    with Lease(str(tmp_path)):
        assert json.loads((tmp_path / "lease.json").read_text())["pid"] != dead.pid


def test_a_holder_that_was_replaced_notices(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 100)
    path = tmp_path / "lease.json"
    with Lease(str(tmp_path)) as taken_lease:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"holder": "another"}))
        with pytest.raises(UserError, match="taken over"):
            taken_lease.check()
    assert path.exists()
