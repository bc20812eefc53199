"""Many hosts, joined by `jax.distributed`. They talk through its coordinator's key-value store."""

import inspect
import json
import logging
import os
import signal
import threading
import time
import traceback
from collections import Counter
from contextlib import nullcontext, suppress
from typing import Any, NoReturn

import jax

from mtf_lib.cluster.hosts import Hosts, WatchedHost
from mtf_lib.cluster.settings import AUTO, Cluster
from mtf_lib.cluster.watchdog import Watchdog
from mtf_lib.compat.jax import global_state
from mtf_lib.system.errors import BAD_INPUT, FAILED, SIGNALLED, Interrupted, JobError, UserError
from mtf_lib.system.progress import log

_BEAT_SECONDS = 0.5
_JOIN_SECONDS = 600
_LAST_WORDS_SECONDS = 3
_LISTENING_SECONDS = 3
_NO_TIMEOUT_MS = 2**31 - 1
_LEAVING = "leaving"


def _is_one_of_many() -> bool:
    """Whether Slurm or GKE started several copies of this command. Asks no server."""
    tasks, workers = os.environ.get("SLURM_STEP_NUM_TASKS"), os.environ.get("TPU_WORKER_HOSTNAMES")
    return tasks not in (None, "1") or "," in (workers or "")


def join(cluster: Cluster) -> Hosts:
    coordinator = cluster.coordinator or (AUTO if _is_one_of_many() else None)
    if coordinator is None:
        return Hosts()
    options: dict[str, Any] = {}
    if coordinator != AUTO:
        options = {"coordinator_address": coordinator, "cluster_detection_method": "deactivate"}
        options |= {"num_processes": cluster.num_hosts, "process_id": cluster.host_id}
        if coordinator.startswith(("localhost:", "127.")):
            options["coordinator_bind_address"] = coordinator
    if "heartbeat_timeout_seconds" in inspect.signature(jax.distributed.initialize).parameters:
        # Its own watch must not end the job before ours does.
        options["heartbeat_timeout_seconds"] = cluster.host_timeout + _JOIN_SECONDS
    with suppress(AttributeError):  # JAX 0.6 has no such switch.
        jax.config.update("jax_enable_preemption_service", False)  # It would catch SIGTERM.
    if not cluster.host_id:
        log.info("Waiting for the other hosts")
    with WatchedHost(_JOIN_SECONDS).deadline(f"joining the other hosts at {coordinator}"):
        try:
            jax.distributed.initialize(initialization_timeout=2 * _JOIN_SECONDS, **options)
        except ValueError as error:
            raise UserError(
                f"Neither Slurm nor a TPU runtime says where the other hosts are ({error}) "
                "Give --coordinator HOST:PORT, --num_hosts and --host_id."
            ) from error
    hosts = DistributedHosts(cluster)
    if not hosts.leads:
        log.setLevel(logging.ERROR)
    return hosts


class DistributedHosts(WatchedHost):
    """Each host keeps a pulse in the store, and watches those of the others."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster.stall_timeout)
        self.index, self.count = global_state.process_id, global_state.num_processes
        self._store, self._host_timeout = global_state.client, cluster.host_timeout
        self._rounds: Counter[str] = Counter()
        self._others = [host for host in range(self.count) if host != self.index]
        self._aborting, self._left = threading.Lock(), threading.Event()
        for host in self._others:
            self._expect_pulse(host)
        self._pulse = threading.Thread(target=self._keep_pulse, name="pulse", daemon=True)
        self._pulse.start()

    def exchange(self, topic: str, value: Any = None, patient: bool = False) -> list[Any]:
        with nullcontext() if patient else self.deadline(f"the hosts' meeting '{topic}'"):
            return self._exchange(topic, value)

    def _exchange(self, topic: str, value: Any) -> list[Any]:
        store, turn = self._store, self._rounds[topic]
        self._rounds[topic] += 1
        folder = f"mtf/exchange/{topic}/{turn}"
        try:
            if not self.leads:
                store.key_value_set(f"{folder}/{self.index}", json.dumps(value))
                return json.loads(store.blocking_key_value_get(f"{folder}/all", _NO_TIMEOUT_MS))
            texts = [json.dumps(value)]
            texts += [
                store.blocking_key_value_get(f"{folder}/{n}", _NO_TIMEOUT_MS) for n in self._others
            ]
            store.key_value_set(f"{folder}/all", joined := f"[{','.join(texts)}]")
            store.key_value_delete(f"mtf/exchange/{topic}/{turn - 1}/")  # All have read it now.
            return json.loads(joined)
        except jax.errors.JaxRuntimeError as error:
            raise JobError("Lost the connection to host 0.") from error

    def _expect_pulse(self, host: int) -> None:
        complaint = (
            f"Host {host} has been silent for {self._host_timeout} s: it was killed, has hung, or "
            "is cut off."
        )
        self._watchdog.arm(host, self._host_timeout, complaint)

    def _read(self, folder: str) -> dict[int, Any]:
        entries = self._store.key_value_dir_get(f"mtf/{folder}/")
        return {int(key.rsplit("/", 1)[1]): json.loads(text) for key, text in entries}

    def _post(self, folder: str, value: Any) -> None:
        self._store.key_value_set(f"mtf/{folder}/{self.index}", json.dumps(value), True)

    def _follow_failures(self) -> None:
        for host, (cause, status) in self._read("failed").items():
            self.abort(f"Host {host} failed: {cause}", status)

    def _keep_pulse(self) -> None:
        seen: dict[int, float] = {}
        while not self._left.wait(_BEAT_SECONDS):
            try:
                self._post("pulse", time.monotonic())
                self._follow_failures()
                before, seen = seen, self._read("pulse")
            except jax.errors.JaxRuntimeError:
                self.abort("Lost the connection to host 0: it was killed, or is cut off.")
            for host in self._others:
                if seen.get(host) != before.get(host):
                    self._expect_pulse(host)

    def _likely_cause(self) -> str:
        """A collective breaks as soon as a host dies, long before its pulse is missed."""
        try:
            before = self._read("pulse")
            time.sleep(_LISTENING_SECONDS)
            self._follow_failures()
            after = self._read("pulse")
        except jax.errors.JaxRuntimeError:
            return "Lost the connection to host 0. "
        silent = [str(host) for host in self._others if after.get(host) == before.get(host)]
        return f"Host {', '.join(silent)} has gone silent. " if silent else ""

    def abort(self, cause: str, status: int = FAILED) -> NoReturn:
        self._aborting.acquire()  # Any other thread that gets here waits for the exit.
        log.error("Error: %s", cause)
        Watchdog(lambda _: os._exit(status)).arm("exit", _LAST_WORDS_SECONDS, "")
        with suppress(jax.errors.JaxRuntimeError):
            if not self._read("failed"):
                self._post("failed", [cause, status])
            self._post(_LEAVING, True)
            # The store lives in host 0, which stays until the others have had time to read it.
            while self.leads and len(self._read(_LEAVING)) < self.count:
                time.sleep(0.05)
        os._exit(status)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None or isinstance(error, Interrupted):
            self.exchange(_LEAVING)
            self._left.set()
            self._pulse.join()
            for host in self._others:
                self._watchdog.disarm(host)
            jax.distributed.shutdown()
        elif isinstance(error, UserError):
            self.abort(str(error), BAD_INPUT)
        elif isinstance(error, KeyboardInterrupt):
            self.abort("Interrupted.", SIGNALLED + signal.SIGINT)
        elif isinstance(error, JobError | BrokenPipeError):
            self.abort(self._likely_cause() + str(error))
        else:
            traceback.print_exception(error)
            self.abort(repr(error))
