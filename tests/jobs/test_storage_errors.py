"""Each storage call of a resume and of its saves fails in turn, with each kind of error."""

import errno
import functools
import itertools
import shutil

import pytest

from mtf_lib.checkpoint import reading, writing
from mtf_lib.cluster import lease
from mtf_lib.compat.tensorflow import tf, tf1
from mtf_lib.jobs import metrics_log
from mtf_lib.jobs.training import setup
from mtf_lib.runners.xla.runner import XlaRunner
from mtf_lib.system import files, stored
from mtf_lib.system.errors import JobError
from tests.commands import losses, mtf, saved_bytes, saved_steps, slow, train, train_arguments

SETTINGS = ["--mesh=batch:1", "--save_every=2", "--gin_param=Retention.keep_last=2"]
ERRORS = {
    "unavailable": lambda: tf.errors.UnavailableError(None, None, "503"),
    "no host": lambda: tf.errors.FailedPreconditionError(None, None, "Couldn't resolve host"),
    "forbidden": lambda: tf.errors.PermissionDeniedError(None, None, "Permission denied"),
    "invalid": lambda: tf.errors.InvalidArgumentError(None, None, "Failed to get matching files"),
    "disk": lambda: OSError(errno.EIO, "Input/output error"),
    "full": lambda: OSError(errno.ENOSPC, "No space left on device"),
    # These two are what a missing file and a damaged one give, so they are only tried once.
    "not found": lambda: tf.errors.NotFoundError(None, None, "Could not find it"),
    "data loss": lambda: tf.errors.DataLossError(None, None, "Checksum does not match"),
}
FOR_GOOD = list(ERRORS)[:-2]


class Storage:
    """Counts the calls that concern `folder`, and fails those whose numbers are in `failing`."""

    def __init__(self, patch, folder):
        self.folder, self.calls, self.failing, self.error = str(folder), [], (), None
        for name in "stat", "exists", "listdir", "makedirs", "rename", "remove", "rmtree":
            self.guard(patch, files.gfile, name)
        for name in "read", "write", "close":
            self.guard(patch, files.gfile.GFile, name, lambda file, *_: file.name)
        self.guard(patch, files, "sync")
        self.guard(patch, writing, "write_slices")
        self.guard(patch, writing, "merge_parts", lambda parts, prefix: prefix)
        self.guard(patch, reading, "read_slice")
        self.guard(patch, tf1.train, "NewCheckpointReader")
        self.guard(patch, metrics_log, "event_writer")

    def guard(self, patch, owner, name, path_of=lambda path, *_: path):
        real = getattr(owner, name)

        def call(*arguments, **named):
            if str(path_of(*arguments)).startswith(self.folder):
                self.calls.append(f"{name} {path_of(*arguments)}")
                if len(self.calls) in self.failing:
                    raise self.error()
            return real(*arguments, **named)

        patch.setattr(owner, name, call)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, text_file):
    """A run at step 4, and the same at step 6."""
    folder = tmp_path_factory.mktemp("storage")
    begun = train(folder / "begun", text_file, *SETTINGS, "--steps=4")
    calm = train(shutil.copytree(begun, folder / "calm"), text_file, *SETTINGS, "--steps=6")
    return begun, calm


@pytest.fixture
def quick(monkeypatch):
    """No pauses, and one step that is built and compiled only once."""
    monkeypatch.setattr(files, "RETRY_PAUSES", (0,))
    monkeypatch.setattr(lease, "RENEW_SECONDS", 1000)
    monkeypatch.setattr(lease, "_SETTLE_SECONDS", 0)
    # A lease that could not be removed would otherwise be this very process's.
    monkeypatch.setattr(lease, "_is_running", lambda *_: False)
    made, build, compile_ = {}, setup.training_step, XlaRunner.compile

    def once(key, make, *arguments):
        if key not in made:
            made[key] = make(*arguments)
        return made[key]

    monkeypatch.setattr(setup, "training_step", functools.partial(once, "step", build))
    monkeypatch.setattr(XlaRunner, "compile", lambda *x: once(x[1].name, compile_, *x))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def check_each_call(tmp_path, text_file, runs, monkeypatch, choose):
    """`choose` maps a call's number to the errors to try there, and whether each stays."""
    (begun, calm), run = runs, tmp_path / "run"
    storage, weights = Storage(monkeypatch, run), saved_bytes(calm)

    def resume(failing=(), error=None):
        storage.calls, storage.failing, storage.error = [], failing, error
        try:
            return mtf(*train_arguments(run, text_file, *SETTINGS, "--steps=6"))
        finally:
            storage.failing = ()

    shutil.copytree(begun, run)
    assert resume().status == 0
    calls, outcomes = list(storage.calls), set()
    for number, call in enumerate(calls, 1):
        for kind, stays in choose(number):
            shutil.rmtree(run)
            shutil.copytree(begun, run)
            result = resume(range(number, 10**6 if stays else number + 1), ERRORS[kind])
            case = f"{kind} {'from' if stays else 'at'} call {number}, {call}: {result.err}"
            outcomes.add(result.status)
            assert "damaged" not in result.err and "has no config" not in result.err, case
            latest = "checkpoints/step-00000004"
            assert contents(run / latest) == contents(begun / latest), case
            if result.status:
                assert result.err.splitlines()[-1].startswith("Error: "), case
                assert result.status == 1 or kind in ("not found", "forbidden"), case
                assert losses(run)[:4] == losses(begun), case
                assert resume().status == 0, case
            assert saved_bytes(run) == weights, case
            assert losses(run) == losses(calm), case
            assert saved_steps(run)[-2:] == [4, 6], case
    assert len(calls) > 50 and outcomes >= {0, 1}


@pytest.mark.slow
def test_some_calls_fail(tmp_path, text_file, runs, monkeypatch, quick):
    cases = itertools.cycle([*((x, False) for x in ERRORS), *((x, True) for x in FOR_GOOD)])
    check_each_call(tmp_path, text_file, runs, monkeypatch, lambda n: [next(cases)] * (n % 6 == 0))


@pytest.mark.parametrize("kind", [slow(kind) for kind in ERRORS])
def test_each_call_fails(tmp_path, text_file, runs, monkeypatch, quick, kind):
    cases = [(kind, False), (kind, True) if kind in FOR_GOOD else ("full", False)]
    check_each_call(tmp_path, text_file, runs, monkeypatch, lambda _: cases)


def test_a_listing_that_tensorflow_calls_not_found_is_not_empty(runs, monkeypatch):
    """Its `listdir` first asks `isdir`, which answers False if the storage fails."""
    from tensorflow.python.lib.io import file_io

    monkeypatch.setattr(files, "RETRY_PAUSES", (0,))
    monkeypatch.setattr(file_io, "is_directory", lambda path: False)
    with pytest.raises(JobError, match="Cannot read"):
        reading.checkpoints(str(runs[0]))


def test_a_host_that_does_not_resolve_hides_no_record(tmp_path, monkeypatch):
    def fail(*_):
        raise ERRORS["no host"]()

    monkeypatch.setattr(files, "RETRY_PAUSES", (0,))
    monkeypatch.setattr(files.gfile.GFile, "read", fail)
    with pytest.raises(JobError, match="resolve host"):
        stored.read_record(f"{tmp_path}/lease.json", 1)
