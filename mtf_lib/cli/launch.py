"""`mtf launch`. It imports no TensorFlow."""

import functools
import shlex
import signal
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field

from mtf_lib.cli.arguments import build_parser
from mtf_lib.cluster import cloud_tpu, launchers
from mtf_lib.cluster.processes import Command, run_together
from mtf_lib.cluster.settings import Cluster
from mtf_lib.cluster.signals import StopRequest
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import BAD_INPUT, FAILED, SIGNALLED, JobError, UserError
from mtf_lib.system.progress import log

MAX_LOCAL_HOSTS = 256
_LONGEST_PAUSE_SECONDS = 60


@dataclass(frozen=True)
class _Launch:
    """How to start a job: `wait` for the machines, run `setup`, then run `commands` together."""

    commands: Callable[[], list[Command]]
    setup: list[Command] = field(default_factory=list)
    wait: Callable[[], None] = lambda: None


def _local_launch(options: Namespace) -> _Launch:
    """A launch of several hosts as processes on this machine."""
    check_count("--hosts", options.hosts, most=MAX_LOCAL_HOSTS)
    check_count("--gpus_per_host", options.gpus_per_host, least=0, most=64)
    return _Launch(
        lambda: launchers.local_commands(options.job, options.hosts, options.gpus_per_host)
    )


def _tpu_waiter(options: Namespace, status: Callable[[], cloud_tpu.Status]) -> Callable[[], None]:
    """A function that waits for the TPU to be ready, and runs `--on_preemption` if it is gone."""
    try:
        revive_command = shlex.split(options.on_preemption or "")
    except ValueError as error:
        raise UserError(f"Cannot read --on_preemption: {error}.") from error
    until_ready = functools.partial(cloud_tpu.wait_until_ready, options.tpu, status, options.wait)

    def wait() -> None:
        try:
            until_ready()
        except cloud_tpu.TpuGoneError:
            if not revive_command:
                raise
            log.info("The TPU is gone. Running: %s", Command(revive_command))
            run_together([Command(revive_command)])
            until_ready()

    return wait


def _tpu_launch(options: Namespace, job: Namespace) -> _Launch:
    """A launch on a Cloud TPU. `job` holds the parsed flags of the command to run.

    Under xla the command runs on each of the TPU's workers, and under estimator it runs here.
    """
    cluster = Cluster(tpu=options.tpu, tpu_zone=options.tpu_zone, gcp_project=options.gcp_project)
    if "estimator" not in (options.runner, job.runner):
        gcloud = launchers.Gcloud(cluster)
        setup = [gcloud.on_every_worker(options.setup)] if options.setup else []
        command = gcloud.job(options.job, options.python, options.workdir)
        return _Launch(lambda: [command], setup, _tpu_waiter(options, gcloud.status))
    if options.setup or options.workdir or "xla" in (options.runner, job.runner):
        raise UserError(
            "The estimator runner runs here, so --setup, --workdir and xla do not apply."
        )
    commands = [launchers.estimator_command(options.job, cluster)]
    if not cloud_tpu.is_named(cluster.tpu):
        return _Launch(lambda: commands)
    wait = _tpu_waiter(options, lambda: cloud_tpu.client_status(cloud_tpu.make_client(cluster)))
    return _Launch(lambda: commands, wait=wait)


def _attempt(launch: _Launch, is_restart: bool) -> tuple[int, bool]:
    """Runs the job once. Returns its exit status, and whether a signal told us to stop.

    It first waits for the machines and runs the setup commands. With `is_restart`, it also stops
    any workers left from the last attempt.
    """
    try:
        launch.wait()
    except JobError as error:
        log.error("Error: %s", error)
        return FAILED, False
    if is_restart:  # If only the connection was lost, the workers are still running.
        run_together([command.stop for command in launch.commands() if command.stop])
    status = run_together(launch.setup)
    if status:
        return status, False
    with StopRequest() as stop:
        status = run_together(launch.commands(), stop)
    return status, bool(stop.number)


def run(options: Namespace) -> int:
    """Launches a command, restarts it after failures as allowed, and returns its last status."""
    check_count("--max_restarts", options.max_restarts, least=0)
    job = build_parser().parse_args(options.job)
    if not hasattr(job, "coordinator"):
        raise UserError(f"`mtf {job.command}` runs in one process, so it is not launched.")
    launch = _local_launch(options) if options.target == "local" else _tpu_launch(options, job)
    if options.dry_run:
        print(*launch.setup, *launch.commands(), sep="\n")
        return 0
    restarts = 0
    while True:
        status, was_stopped = _attempt(launch, is_restart=restarts > 0)
        is_final = status in (0, BAD_INPUT, SIGNALLED + signal.SIGINT)
        if is_final or was_stopped or restarts == options.max_restarts:
            return status
        restarts += 1
        log.info(
            "The job ended with status %d. Restart %d of %d", status, restarts, options.max_restarts
        )
        time.sleep(min(restarts - 1, _LONGEST_PAUSE_SECONDS))
