"""Sending a run's metrics to Weights & Biases or MLflow."""

import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any

from mtf_lib.compat.trackers import switch_off_telemetry
from mtf_lib.jobs.loaded_run import LoadedRun
from mtf_lib.jobs.metrics_log import scalars_of
from mtf_lib.jobs.training.config_file import read_config
from mtf_lib.system import files, stored
from mtf_lib.system.checks import check_choice
from mtf_lib.system.extras import import_extra
from mtf_lib.system.progress import log

FORMAT_VERSION = 1
_PROJECT = "mtf_lib"
_LONGEST_SETTING = 250


class _WeightsAndBiases:
    """A run at Weights & Biases: a new one, or that of `run_id` again."""

    def __init__(
        self, wandb: Any, name: str, settings: Mapping[str, str], run_id: str | None
    ) -> None:
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", name),
            id=run_id,
            resume="allow" if run_id else None,
        )
        self.update(settings)
        # Its own count of steps cannot go back, as that of a resumed run does.
        self._run.define_metric("*", step_metric="step")
        self.run_id = self._run.id

    def update(self, settings: Mapping[str, str]) -> None:
        self._run.config.update(dict(settings), allow_val_change=True)

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        self._run.log({"step": step, **scalars})

    def finish(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


class _MLflow:
    """A run in MLflow: a new one, or that of `run_id` again."""

    def __init__(
        self, mlflow: Any, name: str, settings: Mapping[str, str], run_id: str | None
    ) -> None:
        self._mlflow = mlflow
        self._client = client = mlflow.MlflowClient()
        if run_id:
            self.run_id = run_id
            client.update_run(run_id, status="RUNNING")
            return
        project = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        existing = client.get_experiment_by_name(project)
        experiment = existing.experiment_id if existing else client.create_experiment(project)
        self.run_id = client.create_run(experiment, run_name=name).info.run_id
        client.log_batch(self.run_id, params=[mlflow.entities.Param(*x) for x in settings.items()])

    def update(self, settings: Mapping[str, str]) -> None:
        """Does nothing, since MLflow lets no parameter change."""

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        now = int(time.time() * 1000)
        metrics = [self._mlflow.entities.Metric(k, x, now, step) for k, x in scalars.items()]
        self._client.log_batch(self.run_id, metrics)

    def finish(self, has_failed: bool) -> None:
        self._client.set_terminated(self.run_id, "FAILED" if has_failed else "FINISHED")


_SERVICES: dict[str, Any] = {"wandb": _WeightsAndBiases, "mlflow": _MLflow}


def _saved_settings(model_dir: str) -> dict[str, str]:
    """The bindings in a run's `config.gin` that stand on one line, as texts."""
    bindings = re.findall(r"(?m)^([\w./]+) = (?!\\$)(.+)$", read_config(model_dir) or "")
    return {name: value[:_LONGEST_SETTING] for name, value in bindings}


class Tracker:
    """A callback that sends each line of metrics to 'wandb' or 'mlflow'. Use it in a `with`.

    A resumed run goes on in the same place there. If the service fails, training goes on.
    """

    def __init__(self, service: str, model_dir: str | os.PathLike[str]) -> None:
        check_choice("The tracking service", service, list(_SERVICES))
        switch_off_telemetry(service)
        self._service = service
        self._library = import_extra(service, service, f"--track {service}")
        self._model_dir = files.absolute(os.fspath(model_dir))
        self._run: Any = None
        self._has_failed = False

    def _start(self) -> Any:
        """Opens the run at the service, and keeps its id in the model directory."""
        path = f"{self._model_dir}/tracking_{self._service}.json"
        known_id = (stored.read_record(path, FORMAT_VERSION) or {}).get("run_id")
        name = self._model_dir.rpartition("/")[2]
        settings = _saved_settings(self._model_dir)
        run = _SERVICES[self._service](self._library, name, settings, known_id)
        if run.run_id != known_id:
            stored.write_record(path, FORMAT_VERSION, {"run_id": run.run_id})
        return run

    @contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        """Turns an error of the service's into one warning, after which nothing more is sent."""
        try:
            with redirect_stdout(sys.stderr):
                yield
        except Exception as error:  # The library and the network have their own.
            self._has_failed = True
            log.warning(
                "%s has failed, so from here on the metrics are only in metrics.jsonl. %s: %s",
                self._service,
                type(error).__name__,
                error,
            )

    def __call__(self, metrics: Mapping[str, Any], run: LoadedRun) -> None:
        """Sends one line of metrics, from the leading host."""
        if run.runner.hosts.is_leader and not self._has_failed:
            with self._surviving_failure():
                self._run = self._run or self._start()
                self._run.log(metrics["step"], scalars_of(metrics))

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Tells the service that the run has ended, and whether with an error."""
        if self._run:
            with self._surviving_failure():
                # A resumed run had not yet saved its own when it began.
                self._run.update(_saved_settings(self._model_dir))
                self._run.finish(has_failed=error is not None)
        self._run = None
