"""The files of a model directory that only the leading host writes."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from mtf_lib.checkpoint.progress import Progress
from mtf_lib.checkpoint.reading import check_unused
from mtf_lib.checkpoint.slices import Slice
from mtf_lib.checkpoint.writing import check_model_dir, write_stream
from mtf_lib.cluster.hosts import Hosts
from mtf_lib.cluster.lease import Lease
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.data.vocabulary.saved import save_vocabulary
from mtf_lib.jobs.metrics_log import MetricsLog
from mtf_lib.system import files
from mtf_lib.system.errors import UserError

CONFIG_FILE = "config.gin"


class RunFolder:
    """While entered, this job is the directory's only trainer."""

    def __init__(self, path: str, hosts: Hosts) -> None:
        check_model_dir(path)
        self.path, self._hosts = path, hosts
        self._lease = Lease(path)
        self._metrics: MetricsLog | None = None
        self._config: str | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> "RunFolder":
        with ExitStack() as stack:
            if self._hosts.leads:
                stack.enter_context(self._lease)
            self._hosts.exchange("folder")
            if not files.gfile.isdir(self.path):
                raise UserError(
                    f"Host {self._hosts.index} cannot see {self.path}. The model directory must be "
                    "on storage that all hosts share."
                )
            self._cleanup = stack.pop_all()
        return self

    def begin(self, resumed_step: int | None, vocabulary: Vocabulary, config: str | None) -> None:
        """Forgets any metrics of steps that will be run again."""
        if self._hosts.leads:
            self._config = config
            if resumed_step is None:
                save_vocabulary(vocabulary, self.path)
                self.save_config()
            self._metrics = MetricsLog(self.path, resumed_step or 0)

    def save_config(self) -> None:
        """A resumed run's settings replace the saved ones only once they have led to a save."""
        if self._config is not None:
            files.write_atomically(f"{self.path}/{CONFIG_FILE}", self._config)
            self._config = None

    def log(self, record: Mapping[str, Any]) -> None:
        if self._metrics:
            self._metrics.add(record)

    def flush(self) -> None:
        if self._metrics:
            self._lease.check()
            self._metrics.flush()

    def flush_if_due(self) -> None:
        if self._metrics and self._metrics.due:
            self.flush()

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            if self._metrics:
                self._lease.check()
                self._metrics.close()


def write_run(
    model_dir: str,
    vocabulary: Vocabulary,
    config: str | None,
    progress: Progress,
    slices: Iterable[Slice],
) -> None:
    """A new run of one checkpoint, whose weights were not trained here."""
    with RunFolder(model_dir, Hosts()) as folder:
        check_unused(model_dir)
        folder.begin(None, vocabulary, config)
        write_stream(model_dir, progress, slices)
