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
    """One attempt: wait for the machines, set them up, and run the job's commands together."""

    commands: Callable[[], list[Command]]
    setup: list[Command] = field(default_factory=list)
    wait: Callable[[], None] = lambda: None


def _local(options: Namespace, job: Namespace) -> _Launch:
    check_count("--hosts", options.hosts, most=MAX_LOCAL_HOSTS)
    check_count("--gpus_per_host", options.gpus_per_host, least=0, most=64)
    return _Launch(
        lambda: launchers.local_commands(options.job, options.hosts, options.gpus_per_host)
    )


def _waiting(options: Namespace, status: Callable[[], cloud_tpu.Status]) -> Callable[[], None]:
    try:
        revive = shlex.split(options.on_preemption or "")
    except ValueError as error:
        raise UserError(f"Cannot read --on_preemption: {error}.") from error
    until_ready = functools.partial(cloud_tpu.wait_until_ready, options.tpu, status, options.wait)

    def wait() -> None:
        try:
            until_ready()
        except cloud_tpu.TpuGoneError:
            if not revive:
                raise
            log.info("The TPU is gone. Running: %s", Command(revive))
            run_together([Command(revive)])
            until_ready()

    return wait


def _tpu(options: Namespace, job: Namespace) -> _Launch:
    cluster = Cluster(tpu=options.tpu, tpu_zone=options.tpu_zone, gcp_project=options.gcp_project)
    if "estimator" not in (options.runner, job.runner):
        gcloud = launchers.Gcloud(cluster)
        setup = [gcloud.on_every_worker(options.setup)] if options.setup else []
        command = gcloud.job(options.job, options.python, options.workdir)
        return _Launch(lambda: [command], setup, _waiting(options, gcloud.status))
    if options.setup or options.workdir or "xla" in (options.runner, job.runner):
        raise UserError(
            "The estimator runner runs here, so --setup, --workdir and xla do not apply."
        )
    commands = [launchers.estimator_command(options.job, cluster)]
    if not cloud_tpu.is_named(cluster.tpu):
        return _Launch(lambda: commands)
    wait = _waiting(options, lambda: cloud_tpu.client_status(cloud_tpu.make_client(cluster)))
    return _Launch(lambda: commands, wait=wait)


def _attempt(launch: _Launch, is_restart: bool) -> tuple[int, bool]:
    """The job's status, and whether it was this process that was told to stop."""
    try:
        launch.wait()
    except JobError as error:
        log.error("Error: %s", error)
        return FAILED, False
    if is_restart:  # If only the connection was lost, the workers are still running.
        run_together([command.stop for command in launch.commands() if command.stop])
    if status := run_together(launch.setup):
        return status, False
    with StopRequest() as stop:
        status = run_together(launch.commands(), stop)
    return status, bool(stop.number)


def run(options: Namespace) -> int:
    check_count("--max_restarts", options.max_restarts, least=0)
    job = build_parser().parse_args(options.job)
    if not hasattr(job, "coordinator"):
        raise UserError(f"`mtf {job.command}` runs in one process, so it is not launched.")
    launch = {"local": _local, "tpu": _tpu}[options.target](options, job)
    if options.dry_run:
        print(*launch.setup, *launch.commands(), sep="\n")
        return 0
    for restart in range(1, options.max_restarts + 2):
        status, stopped = _attempt(launch, restart > 1)
        final = status in (0, BAD_INPUT, SIGNALLED + signal.SIGINT)
        if final or stopped or restart > options.max_restarts:
            break
        log.info(
            "The job ended with status %d. Restart %d of %d", status, restart, options.max_restarts
        )
        time.sleep(min(restart - 1, _LONGEST_PAUSE_SECONDS))
    return status
