"""The files of a model directory that only the leading host writes."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from mtf_lib.checkpoint.progress import Progress
from mtf_lib.checkpoint.roles import Roles
from mtf_lib.checkpoint.slices import Slice
from mtf_lib.checkpoint.writing import check_model_dir, write_stream
from mtf_lib.cluster.hosts import Hosts
from mtf_lib.cluster.lease import Lease
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.data.vocabulary.saved import save_vocabulary
from mtf_lib.jobs.metrics_log import MetricsLog, SamplesLog
from mtf_lib.jobs.training.config_file import CONFIG_FILE
from mtf_lib.jobs.training.ownership import check_may_train_in, check_unused
from mtf_lib.system import files
from mtf_lib.system.errors import UserError


class RunFolder:
    """A model directory, held by its lease so that this job is its only trainer while entered.

    `config` is the text to save as `config.gin`. On any host but the leader, the methods write
    nothing.
    """

    def __init__(self, path: str, hosts: Hosts, config: str | None) -> None:
        """Checks the path of a model directory, which is locked for this job only on entry.

        `config` is the text that the leading host will later save as `config.gin`, or None.
        """
        check_model_dir(path)
        self.path = path
        self._hosts = hosts
        self._lease = Lease(path)
        self._metrics: MetricsLog | None = None
        self._samples: SamplesLog | None = None
        self._unsaved_config = config if hosts.is_leader else None
        self._cleanup = ExitStack()

    def __enter__(self) -> "RunFolder":
        """Has the leader claim the folder, and checks that every host can see it."""
        with ExitStack() as stack:
            if self._hosts.is_leader:
                check_may_train_in(self.path, saves_config=self._unsaved_config is not None)
                stack.enter_context(self._lease)
            self._hosts.exchange("folder")  # The others wait for the leader to make it.
            if not files.is_folder(self.path):
                raise UserError(
                    f"Host {self._hosts.index} cannot see {self.path}. The model directory must be "
                    "on storage that all hosts share."
                )
            self._cleanup = stack.pop_all()
        return self

    def begin(self, resumed: Progress | None, vocabulary: Vocabulary) -> None:
        """Opens the log of metrics, and for a new run saves the vocabulary and the settings.

        `resumed` is the progress of the checkpoint that training resumes from, or None for a new
        run. The log drops the steps after it, and any evaluation that will be run again.
        """
        if not self._hosts.is_leader:
            return
        if resumed is None:
            save_vocabulary(vocabulary, self.path)
            self.save_config()
        step = resumed.step if resumed else 0
        is_evaluated = resumed is not None and resumed.evaluated_step == step
        self._metrics = MetricsLog(self.path, step, keeps_evaluation=is_evaluated)
        self._samples = SamplesLog(self.path, step)

    def save_config(self) -> None:
        """Writes `config.gin`, the first time that it is called.

        A resumed run calls it at its first save, so that settings which fail replace nothing.
        """
        if self._unsaved_config is not None:
            files.write_atomically(f"{self.path}/{CONFIG_FILE}", self._unsaved_config)
            self._unsaved_config = None

    def log(self, record: Mapping[str, Any]) -> None:
        """Queues a record of metrics for the next `flush`."""
        if self._metrics:
            self._metrics.add(record)

    def log_samples(self, step: int, samples: Iterable[Mapping[str, Any]]) -> None:
        """Queues some of the samples that a step has trained on."""
        if self._samples:
            for sample in samples:
                self._samples.add({"step": step, **sample})

    def flush(self) -> None:
        """Writes the queued metrics, after checking that this job still holds the folder's lock."""
        if self._metrics and self._samples:
            self._lease.check()
            self._samples.flush()
            self._metrics.flush()

    def flush_if_due(self) -> None:
        """Writes the pending lines of metrics, if the log says that it is time."""
        if self._metrics and self._metrics.due:
            self.flush()

    def __exit__(self, *_: object) -> None:
        """Writes the last metrics, if this job still holds the folder's lock, and releases it."""
        with self._cleanup:
            if self._metrics:
                self.flush()
                self._metrics.close()


def write_run(
    model_dir: str,
    vocabulary: Vocabulary,
    config: str | None,
    progress: Progress,
    slices: Iterable[Slice],
    roles: Roles = Roles(),
) -> None:
    """Writes a model directory with one checkpoint, as for imported or averaged weights.

    `config` is the text of its `config.gin`, `progress` the checkpoint's record of its step, and
    `slices` the variables' values, in pieces. `roles` says which are narrow or adapters.
    """
    with RunFolder(model_dir, Hosts(), config) as folder:
        check_unused(model_dir)
        folder.begin(None, vocabulary)
        write_stream(model_dir, progress, slices, roles)
