import numpy as np
import pytest

from mtf_lib.checkpoint import slices, writing
from mtf_lib.checkpoint.progress import Progress
from mtf_lib.checkpoint.reading import candidates, checkpoints
from mtf_lib.checkpoint.slices import Slice
from mtf_lib.checkpoint.writing import CheckpointWriter, Retention
from mtf_lib.cluster.hosts import Hosts
from mtf_lib.compat.tensorflow import tf
from mtf_lib.system import files
from mtf_lib.system.errors import JobError, UserError
from tests.commands import saved_steps
from tests.meshes import normal

X = normal(6, 8)
HALVES = [Slice("x", X.shape, (0, 0), X[:, :4]), Slice("x", X.shape, (0, 4), X[:, 4:])]


def save(folder, step, retention=None, **progress):
    """Writes a checkpoint of `HALVES` at a step."""
    writer = CheckpointWriter(str(folder), retention or Retention(), Hosts())
    writer.write(Progress("bytes", step, **progress), HALVES)


def test_any_slice_can_be_read_and_tensorflow_reads_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(slices, "_PIECE_BYTES", 12)
    save(tmp_path / "a run é", 3)
    moved = str((tmp_path / "a run é").rename(tmp_path / "moved"))
    (checkpoint,) = checkpoints(moved)
    np.testing.assert_array_equal(checkpoint.read("x", (slice(1, 4), slice(2, 7))), X[1:4, 2:7])
    reader = tf.train.load_checkpoint(moved)
    np.testing.assert_array_equal(reader.get_tensor("x"), X)
    assert reader.get_tensor("global_step") == 3


def test_the_last_the_best_and_milestones_are_kept(tmp_path):
    for step in range(1, 12):
        save(tmp_path, step, Retention(keep_last=2, keep_every=4), best_step=min(step, 3))
    assert saved_steps(tmp_path) == [3, 4, 8, 10, 11]
    assert [candidates(str(tmp_path), x)[0].step for x in ("latest", "best", "8")] == [11, 3, 8]
    with pytest.raises(UserError, match="steps 3, 4, 8, 10, 11"):
        candidates(str(tmp_path), "5")


def test_a_partial_checkpoint_does_not_count_and_is_cleared_away(tmp_path):
    save(tmp_path, 1)
    save(tmp_path, 2)
    (tmp_path / "checkpoints/step-00000002/progress.json").unlink()
    assert saved_steps(tmp_path) == [1]
    save(tmp_path, 3)
    assert not (tmp_path / "checkpoints/step-00000002").exists()


@pytest.mark.parametrize("stage", ["write_slices", "merge_parts"])
def test_a_failed_write_is_retried(tmp_path, monkeypatch, stage):
    real = getattr(writing, stage)
    failures = [tf.errors.UnavailableError(None, None, "503")] * 2

    def flaky(*arguments):
        real(*arguments)
        if failures:
            raise failures.pop()

    monkeypatch.setattr(files, "RETRY_PAUSES", (0, 0))
    monkeypatch.setattr(writing, stage, flaky)
    save(tmp_path, 1)
    assert not failures
    np.testing.assert_array_equal(checkpoints(str(tmp_path))[0].read("x"), X)


def test_a_full_disk_is_named_and_costs_no_checkpoint(tmp_path, monkeypatch):
    def write_to_a_full_disk(*_):
        with files.gfile.GFile("/dev/full", "wb") as file:
            file.write(bytes(2**16))

    save(tmp_path, 1, Retention(keep_last=1))
    monkeypatch.setattr(writing, "write_slices", write_to_a_full_disk)
    with pytest.raises(JobError, match=r"step-00000002.*The disk is full"):
        save(tmp_path, 2, Retention(keep_last=1))
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000001"]
