"""The commands that start one job: on this machine, or on either kind of TPU pod."""

import hashlib
import json
import os
import re
import shlex
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from mtf_lib.cluster import cloud_tpu
from mtf_lib.cluster.processes import Command
from mtf_lib.cluster.settings import AUTO, Cluster
from mtf_lib.system.errors import UserError


def _mtf_arguments(python: str, arguments: Sequence[str]) -> list[str]:
    """The command line that runs `mtf` under a given Python."""
    return [python, "-m", "mtf_lib", *arguments]


def _free_port() -> int:
    """A TCP port on this machine that nothing is using at the moment."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        _, port = probe.getsockname()
        return port


def local_commands(arguments: Sequence[str], hosts: int, gpus_per_host: int = 0) -> list[Command]:
    """The commands that run one job as several processes on this machine, each with its GPUs.

    `arguments` are those of the `mtf` command, and `hosts` is the number of processes.
    """
    cluster_flags = [f"--coordinator=127.0.0.1:{_free_port()}", f"--num_hosts={hosts}"]
    commands = []
    for host in range(hosts):
        host_flags = [*cluster_flags, f"--host_id={host}"] if hosts > 1 else []
        gpus = range(host * gpus_per_host, (host + 1) * gpus_per_host)
        environment = {"JAX_LOCAL_DEVICE_IDS": ",".join(map(str, gpus))} if gpus else {}
        if gpus and hosts == 1:  # JAX reads its own variable only when it joins other hosts.
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, gpus))).split(",")
            environment = {"CUDA_VISIBLE_DEVICES": ",".join(visible[:gpus_per_host])}
        command_line = _mtf_arguments(sys.executable, [*arguments, *host_flags])
        commands.append(Command(command_line, f"host {host}", environment))
    return commands


def estimator_command(arguments: Sequence[str], cluster: Cluster) -> Command:
    """The command for the estimator runner: one process here, which drives all a TPU's workers.

    `arguments` are those of the `mtf` command, and `cluster` names the TPU.
    """
    names = {"tpu": cluster.tpu, "tpu_zone": cluster.tpu_zone, "gcp_project": cluster.gcp_project}
    flags = [f"--{name}={value}" for name, value in names.items() if value]
    # On a pod's own VM, the worker's server holds the chips.
    environment = {} if cluster.tpu == cloud_tpu.LOCAL else {"TPU_LOAD_LIBRARY": "0"}
    command_line = _mtf_arguments(sys.executable, [*arguments, "--runner=estimator", *flags])
    return Command(command_line, environment=environment)


@dataclass(frozen=True)
class Gcloud:
    """Makes the `gcloud` commands that reach the workers of a TPU VM."""

    cluster: Cluster

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][\w./-]*", str(self.cluster.tpu)):
            raise UserError(f"'{self.cluster.tpu}' is not the name of a Cloud TPU.")

    def _tpu_vm(self, verb: str, *flags: str) -> list[str]:
        """The command line `gcloud compute tpus tpu-vm VERB` for this TPU."""
        places = {"zone": self.cluster.tpu_zone, "project": self.cluster.gcp_project}
        where = [f"--{name}={value}" for name, value in places.items() if value]
        return ["gcloud", "compute", "tpus", "tpu-vm", verb, str(self.cluster.tpu), *where, *flags]

    def on_every_worker(self, script: str) -> Command:
        """The command that runs a shell script on all workers, over SSH."""
        return Command(self._tpu_vm("ssh", "--worker=all", "--quiet", f"--command={script}"))

    @property
    def describe(self) -> Command:
        """The command that prints the TPU's description as JSON."""
        return Command(self._tpu_vm("describe", "--format=json"))

    def status(self) -> cloud_tpu.Status:
        """Asks gcloud for the TPU's state and health."""
        process = self.describe.start()
        printed, complaint = process.communicate()
        try:
            node = json.loads(printed)
        except ValueError:
            raise cloud_tpu.look_up_error(str(self.cluster.tpu), complaint.strip()) from None
        return node.get("state"), node.get("health")

    def job(self, arguments: Sequence[str], python: str, folder: str | None) -> Command:
        """The command that runs `mtf` on all workers, in `folder`, with a command to stop it.

        The workers' shell sees each argument quoted, so it stays text. `python` is the path of the
        interpreter on the workers.
        """
        job_arguments = [*arguments, "--runner=xla", f"--coordinator={AUTO}"]
        job = shlex.join(_mtf_arguments(python, job_arguments))
        job_id = hashlib.sha256(job.encode(errors="replace")).hexdigest()[:12]
        pid_file = f"~/.mtf-{job_id}.pid"
        # The process id may have passed to another program, whose environment lacks this mark.
        mark = f"MTF_JOB={job_id}"
        is_running = f'grep -qsa {mark} "/proc/$(cat {pid_file} 2>/dev/null)/environ"'
        wait = f"while {is_running}; do sleep 1; done"
        # gcloud runs a script again if the connection drops, or if a signal ends its shell.
        start_script = f"if {is_running}; then {wait}; exit 1; fi; "
        if folder:
            start_script += f"cd -- {shlex.quote(folder)} || exit; "
        start_script += f"{mark} {job} & echo $! > {pid_file}; wait $!"
        stop_script = f'if {is_running}; then kill -TERM "$(cat {pid_file})"; fi; {wait}'
        start = self.on_every_worker(start_script)
        return Command(start.arguments, stop=self.on_every_worker(stop_script))
