"""The commands that start one job: on this machine, or on either kind of TPU pod."""

import hashlib
import json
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


def _mtf(python: str, arguments: Sequence[str]) -> list[str]:
    return [python, "-m", "mtf_lib", *arguments]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def local_commands(arguments: Sequence[str], hosts: int, gpus_per_host: int = 0) -> list[Command]:
    joining = [f"--coordinator=127.0.0.1:{_free_port()}", f"--num_hosts={hosts}"]
    commands = []
    for host in range(hosts):
        own = [*joining, f"--host_id={host}"] if hosts > 1 else []
        gpus = ",".join(str(host * gpus_per_host + n) for n in range(gpus_per_host))
        environment = {"JAX_LOCAL_DEVICE_IDS": gpus} if gpus else {}
        commands.append(
            Command(_mtf(sys.executable, [*arguments, *own]), f"host {host}", environment)
        )
    return commands


def estimator_command(arguments: Sequence[str], cluster: Cluster) -> Command:
    """One process here, which drives all the TPU's workers."""
    names = {"tpu": cluster.tpu, "tpu_zone": cluster.tpu_zone, "gcp_project": cluster.gcp_project}
    flags = [f"--{name}={value}" for name, value in names.items() if value]
    # On a pod's own VM, the worker's server holds the chips.
    environment = {} if cluster.tpu == cloud_tpu.LOCAL else {"TPU_LOAD_LIBRARY": "0"}
    return Command(
        _mtf(sys.executable, [*arguments, "--runner=estimator", *flags]), "", environment
    )


@dataclass(frozen=True)
class Gcloud:
    """Reaches every worker of a TPU VM."""

    cluster: Cluster

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][\w./-]*", str(self.cluster.tpu)):
            raise UserError(f"'{self.cluster.tpu}' is not the name of a Cloud TPU.")

    def _tpu_vm(self, verb: str, *flags: str) -> list[str]:
        places = {"zone": self.cluster.tpu_zone, "project": self.cluster.gcp_project}
        where = [f"--{name}={value}" for name, value in places.items() if value]
        return ["gcloud", "compute", "tpus", "tpu-vm", verb, str(self.cluster.tpu), *where, *flags]

    def on_every_worker(self, script: str) -> Command:
        return Command(self._tpu_vm("ssh", "--worker=all", "--quiet", f"--command={script}"))

    @property
    def describe(self) -> Command:
        return Command(self._tpu_vm("describe", "--format=json"))

    def status(self) -> cloud_tpu.Status:
        process = self.describe.start()
        printed, complaint = process.communicate()
        try:
            node = json.loads(printed)
        except ValueError:
            raise cloud_tpu.look_up_error(str(self.cluster.tpu), complaint.strip()) from None
        return node.get("state"), node.get("health")

    def job(self, arguments: Sequence[str], python: str, folder: str | None) -> Command:
        """The workers' shell sees each argument quoted, so it stays text."""
        job = shlex.join(_mtf(python, [*arguments, "--runner=xla", f"--coordinator={AUTO}"]))
        name = hashlib.sha256(job.encode(errors="replace")).hexdigest()[:12]
        pid_file, mark = f"~/.mtf-{name}.pid", f"MTF_JOB={name}"
        # The process id may have passed to another program, which lacks the mark.
        running = f'grep -qsa {mark} "/proc/$(cat {pid_file} 2>/dev/null)/environ"'
        wait = f"while {running}; do sleep 1; done"
        # gcloud runs a script again if the connection drops, or if a signal ends its shell.
        start = f"if {running}; then {wait}; exit 1; fi; "
        start += f"cd -- {shlex.quote(folder)} || exit; " if folder else ""
        start += f"{mark} {job} & echo $! > {pid_file}; wait $!"
        end = f'if {running}; then kill -TERM "$(cat {pid_file})"; fi; {wait}'
        return Command(self.on_every_worker(start).arguments, stop=self.on_every_worker(end))
