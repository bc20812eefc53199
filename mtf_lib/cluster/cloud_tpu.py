"""Asking the Cloud TPU API about a TPU, and waiting until it can be used."""

import re
import time
from collections.abc import Callable
from typing import Any

from mtf_lib.cluster.settings import Cluster
from mtf_lib.compat.cloud import allow_cloud
from mtf_lib.system.errors import JobError, UserError
from mtf_lib.system.progress import log

LOCAL = "local"
POLL_SECONDS = 15.0
_DEFAULT_WORKER_PORT = 8470
_GONE_STATES = {"PREEMPTED", "TERMINATED", "STOPPED", "DELETING"}

# A TPU's state and health, such as READY and HEALTHY. Either may be unknown.
Status = tuple[str | None, str | None]


class TpuGoneError(JobError):
    """The TPU will not come back by itself."""


def look_up_error(name: str, cause: str) -> JobError:
    """The error for a failed query of the Cloud TPU API: `TpuGoneError` if the TPU is not found."""
    kind = TpuGoneError if re.search(r"NOT_FOUND|HttpError 404", cause) else JobError
    return kind(f"Cannot look up the TPU '{name}': {cause}")


def is_named(tpu: str | None) -> bool:
    """Whether `--tpu` is a name that the Cloud TPU API knows, and not 'local' or an address."""
    return tpu is not None and tpu != LOCAL and not tpu.startswith("grpc://")


def make_client(cluster: Cluster, service: Any = None) -> Any:
    """A client of the Cloud TPU API for the cluster's TPU. `service` stands in for Google's API."""
    if is_named(cluster.tpu) and not (cluster.tpu_zone and cluster.gcp_project):
        # The client would ask the metadata address for them, and wait without a timeout.
        raise UserError(f"The TPU '{cluster.tpu}' needs --tpu_zone and --gcp_project.")
    if is_named(cluster.tpu) and service is None:
        allow_cloud()
    try:
        import cloud_tpu_client
    except ImportError:
        raise UserError(
            "This needs cloud-tpu-client. In a clone of mtf_lib, run: pip install '.[estimator]'"
        ) from None
    return cloud_tpu_client.Client(
        cluster.tpu, cluster.tpu_zone, cluster.gcp_project, service=service
    )


def _ask_api(client: Any, question: Callable[[], Any]) -> Any:
    """Calls `question`, which uses `client`, and reports any failure with the TPU's name."""
    try:
        return question()
    except Exception as error:  # Credentials, HTTP and the client each have errors of their own.
        raise look_up_error(client.name(), str(error)) from error


def client_status(client: Any) -> Status:
    """The state and the health of the client's TPU."""
    return _ask_api(client, lambda: (client.state(), client.health()))


def worker_addresses(client: Any) -> list[str]:
    """The `HOST:PORT` of each of the TPU's workers."""
    return [
        f"{endpoint['ipAddress']}:{endpoint.get('port', _DEFAULT_WORKER_PORT)}"
        for endpoint in _ask_api(client, client.network_endpoints)
    ]


def wait_until_ready(name: str, status: Callable[[], Status], timeout: float) -> None:
    """Polls `status` until the TPU is ready and healthy, for at most `timeout` seconds."""
    deadline = time.monotonic() + timeout
    last_reported = None
    while True:
        state, health = status()
        # A TPU VM often reports no health at all.
        if state == "READY" and health in (None, "HEALTHY", "HEALTH_UNSPECIFIED"):
            return
        condition = f"{state} and {health}" if health else f"{state}"
        if state in _GONE_STATES:
            raise TpuGoneError(f"The TPU '{name}' is {condition}. Create or start it again.")
        if time.monotonic() >= deadline:
            raise JobError(f"The TPU '{name}' is still {condition} after {timeout:g} s.")
        if (state, health) != last_reported:
            log.info("Waiting for the TPU '%s', which is %s", name, condition)
        last_reported = state, health
        time.sleep(min(POLL_SECONDS, timeout))
