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
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NoReturn

import jax

from mtf_lib.cluster import slurm
from mtf_lib.cluster.hosts import Hosts, WatchedHost
from mtf_lib.cluster.settings import AUTO, Cluster
from mtf_lib.cluster.watchdog import Watchdog
from mtf_lib.compat.jax import global_state
from mtf_lib.system.errors import BAD_INPUT, FAILED, SIGNALLED, Interrupted, JobError, UserError
from mtf_lib.system.progress import log

_HEARTBEAT_SECONDS = 0.5
_JOIN_SECONDS = 600
# How long a failing host may take to tell the others.
_ABORT_SECONDS = 3
# After a broken collective, how long to watch for a host whose heartbeat has stopped.
_DIAGNOSIS_SECONDS = 3
_NO_TIMEOUT_MS = 2**31 - 1
# Topics under which each host posts one value in the store.
_HEARTBEAT = "pulse"
_LEADERS_HEARTBEAT = "first_pulse"
_FAILURE = "failed"
_LEAVING = "leaving"


def _is_one_of_many() -> bool:
    """Whether Slurm or GKE started several copies of this command. Asks no server."""
    slurm_tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
    tpu_workers = os.environ.get("TPU_WORKER_HOSTNAMES", "")
    return slurm_tasks != "1" or "," in tpu_workers


def _initialize_options(coordinator: str, cluster: Cluster) -> dict[str, Any]:
    """The arguments for `jax.distributed.initialize`."""
    options: dict[str, Any] = {"initialization_timeout": 2 * _JOIN_SECONDS}
    if coordinator != AUTO:
        options |= {
            "coordinator_address": coordinator,
            "cluster_detection_method": "deactivate",
            "num_processes": cluster.num_hosts,
            "process_id": cluster.host_id,
        }
        if coordinator.startswith(("localhost:", "127.")):
            options["coordinator_bind_address"] = coordinator
    if gpus := slurm.own_gpus(os.environ):
        options["local_device_ids"] = gpus
    if "heartbeat_timeout_seconds" in inspect.signature(jax.distributed.initialize).parameters:
        # Its own watch must not end the job before ours does.
        options["heartbeat_timeout_seconds"] = cluster.host_timeout + _JOIN_SECONDS
    return options


def join(cluster: Cluster) -> Hosts:
    """Connects this process to the job's other hosts, if any. Only host 0 then logs progress."""
    coordinator = cluster.coordinator or (AUTO if _is_one_of_many() else None)
    if coordinator is None:
        return Hosts()
    options = _initialize_options(coordinator, cluster)
    with suppress(AttributeError):  # JAX 0.6 has no such switch.
        jax.config.update("jax_enable_preemption_service", False)  # It would catch SIGTERM.
    if not cluster.host_id:
        log.info("Waiting for the other hosts")
    with WatchedHost(_JOIN_SECONDS).deadline(f"joining the other hosts at {coordinator}"):
        try:
            jax.distributed.initialize(**options)
        except ValueError as error:
            raise UserError(
                f"Neither Slurm nor a TPU runtime says where the other hosts are ({error}) "
                "Give --coordinator HOST:PORT, --num_hosts and --host_id."
            ) from error
    hosts = DistributedHosts(cluster)
    if not hosts.is_leader:
        log.setLevel(logging.ERROR)
    return hosts


class DistributedHosts(WatchedHost):
    """One of several hosts. Host 0 watches the heartbeats of all others, and they watch its own."""

    def __init__(self, cluster: Cluster) -> None:
        """Takes this host's place from `jax.distributed`, and starts exchanging heartbeats."""
        super().__init__(cluster.stall_timeout)
        self.index = global_state.process_id
        self.count = global_state.num_processes
        self._store = global_state.client
        self._host_timeout = cluster.host_timeout
        self._rounds: Counter[str] = Counter()  # The exchanges made so far on each topic.
        self._other_hosts = [host for host in range(self.count) if host != self.index]
        self._aborting = threading.Lock()
        self._has_left = threading.Event()
        self._watched_hosts = self._other_hosts if self.is_leader else [0]
        for host in self._watched_hosts:
            self._expect_heartbeat(host)
        self._heartbeat_thread = threading.Thread(
            target=self._exchange_heartbeats, name="heartbeat", daemon=True
        )
        self._heartbeat_thread.start()

    def exchange(self, topic: str, value: Any = None, patient: bool = False) -> list[Any]:
        """Gives `value` to all hosts, and returns every host's value in the order of their numbers.

        `topic` names a series of exchanges, which all hosts make in one order. The wait has a
        deadline unless `patient` is set.
        """
        with nullcontext() if patient else self.deadline(f"the hosts' meeting '{topic}'"):
            return self._exchange(topic, value, list)

    def largest(self, topic: str, numbers: Sequence[Any]) -> list[Any]:
        """For each of `numbers`, the largest that any host gives in its place."""
        with self.deadline(f"the hosts' meeting '{topic}'"):
            return self._exchange(
                topic, numbers, lambda lists: [max(x) for x in zip(*lists, strict=True)]
            )

    def _exchange(self, topic: str, value: Any, combine: Callable[[list], list]) -> list[Any]:
        """One round: each host sends its value to host 0, which posts `combine(values)`."""
        round_number = self._rounds[topic]
        self._rounds[topic] += 1
        folder = f"mtf/exchange/{topic}/{round_number}"
        try:
            if not self.is_leader:
                self._store.key_value_set(f"{folder}/{self.index}", json.dumps(value))
                return json.loads(self._wait_for(f"{folder}/all"))
            texts = [json.dumps(value)]
            texts += [self._wait_for(f"{folder}/{host}") for host in self._other_hosts]
            list_text = json.dumps(combine(list(map(json.loads, texts))))
            self._store.key_value_set(f"{folder}/all", list_text)
            # A host that has sent its value for this round has read the list of the last.
            self._store.key_value_delete(f"mtf/exchange/{topic}/{round_number - 1}/")
            return json.loads(list_text)
        except jax.errors.JaxRuntimeError as error:
            raise JobError("Lost the connection to host 0.") from error

    def _wait_for(self, key: str) -> str:
        """The text under a key of the store, once some host has set it."""
        return self._store.blocking_key_value_get(key, _NO_TIMEOUT_MS)

    def _expect_heartbeat(self, host: int) -> None:
        """Starts afresh the timer that ends the job if `host` stays silent."""
        complaint = (
            f"Host {host} has been silent for {self._host_timeout} s: it was killed, has hung, or "
            "is cut off."
        )
        self._watchdog.arm(host, self._host_timeout, complaint)

    def _read_posts(self, topic: str) -> dict[int, Any]:
        """The latest value that each host has posted on a topic, by the host's number."""
        posts = {}
        for key, text in self._store.key_value_dir_get(f"mtf/{topic}/"):
            _, _, host = key.rpartition("/")
            posts[int(host)] = json.loads(text)
        return posts

    def _post(self, topic: str, value: Any) -> None:
        """Sets this host's value on a topic, without waiting for anyone to read it.

        It goes into the key-value store that all hosts share. A topic is a kind of news, such as a
        heartbeat or a failure.
        """
        key = f"mtf/{topic}/{self.index}"
        self._store.key_value_set(key, json.dumps(value), allow_overwrite=True)

    def _abort_if_another_failed(self) -> None:
        """Ends this process with the cause and the status that a failed host has posted."""
        for host, (cause, status) in self._read_posts(_FAILURE).items():
            self.abort(f"Host {host} failed: {cause}", status)

    def _beat(self) -> dict[int, float]:
        """Posts this host's heartbeat, and gives the latest of each host that it watches."""
        topics = _LEADERS_HEARTBEAT, _HEARTBEAT
        own_topic, watched_topic = topics if self.is_leader else reversed(topics)
        self._post(own_topic, time.monotonic())
        self._abort_if_another_failed()
        return self._read_posts(watched_topic)

    def _exchange_heartbeats(self) -> None:
        """Posts this host's heartbeat and checks on the others, until this host leaves the job."""
        previous: dict[int, float] = {}
        while not self._has_left.wait(_HEARTBEAT_SECONDS):
            try:
                latest = self._beat()
            except jax.errors.JaxRuntimeError:
                self.abort("Lost the connection to host 0: it was killed, or is cut off.")
            for host in self._watched_hosts:
                if latest.get(host) != previous.get(host):
                    self._expect_heartbeat(host)
            previous = latest

    def _likely_cause(self) -> str:
        """A sentence that names the hosts that have just gone silent, or "" if none has.

        A collective breaks as soon as a host dies, long before its heartbeat is overdue.
        """
        try:
            before = self._read_posts(_HEARTBEAT) | self._read_posts(_LEADERS_HEARTBEAT)
            time.sleep(_DIAGNOSIS_SECONDS)
            self._abort_if_another_failed()
            after = self._read_posts(_HEARTBEAT) | self._read_posts(_LEADERS_HEARTBEAT)
        except jax.errors.JaxRuntimeError:
            return "Lost the connection to host 0. "
        silent = [str(host) for host in self._other_hosts if after.get(host) == before.get(host)]
        return f"Host {', '.join(silent)} has gone silent. " if silent else ""

    def abort(self, cause: str, status: int = FAILED) -> NoReturn:
        """Ends this process, after posting the cause so that the other hosts end too."""
        self._aborting.acquire()  # Any other thread that gets here waits for the exit.
        log.error("Error: %s", cause)
        Watchdog(lambda _: os._exit(status)).arm("exit", _ABORT_SECONDS, "")
        with suppress(jax.errors.JaxRuntimeError):
            if not self._read_posts(_FAILURE):
                self._post(_FAILURE, [cause, status])
            self._post(_LEAVING, True)
            # The store lives in host 0, which stays until the others have had time to read it.
            while self.is_leader and len(self._read_posts(_LEAVING)) < self.count:
                time.sleep(0.05)
        os._exit(status)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Leaves the job together with the other hosts, or after an error aborts them all."""
        if error is None or isinstance(error, Interrupted):
            self.exchange(_LEAVING)
            self._has_left.set()
            self._heartbeat_thread.join()
            for host in self._watched_hosts:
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
