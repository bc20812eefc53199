"""Keeps a second trainer out of a model directory. Object stores have no locks, so it is a lease.

The holder rewrites `lease.json` every few seconds. A holder on this machine is looked up by its
process id; for any other, the file is watched until it changes or has had time to.
"""

import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from typing import Any

import psutil

from mtf_lib.system import files, stored
from mtf_lib.system.errors import JobError, UserError
from mtf_lib.system.progress import log

FORMAT_VERSION = 1
LEASE_FILE = "lease.json"
RENEW_SECONDS = 2.0
EXPIRY_SECONDS = 15.0
# The write of a trainer that started at the same moment takes about as long as our own. We wait for
# that many times our own write, and at least that many seconds.
_SETTLE_WRITES = 3
_SETTLE_SECONDS = 0.1


def _process_space() -> str:
    """Identifies the machine, boot and container within which a process id has its meaning."""
    space = socket.gethostname()
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        space += f" {boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return space


def _is_running(pid: int, started: float) -> bool:
    """Whether the process that got this id at the time `started` is still alive."""
    try:
        process = psutil.Process(pid)
        is_same_process = abs(process.create_time() - started) < 2
        return is_same_process and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _describe_holder(record: dict[str, Any]) -> str:
    """Names the process that wrote a lease file's `record`, for an error message."""
    return f"process {record['pid']} on {record['host']}"


def is_leased(model_dir: str) -> bool:
    """Whether a model directory has a lease file, by which a trainer claims it while it runs.

    That trainer may have died since.
    """
    return files.exists(f"{model_dir}/{LEASE_FILE}")


class Lease:
    """A trainer's claim on a model directory, which a thread renews while the block runs."""

    def __init__(self, model_dir: str) -> None:
        """Prepares this process's claim to be the only trainer in `model_dir`, but writes none."""
        self._model_dir = model_dir
        self._path = f"{model_dir}/{LEASE_FILE}"
        self._record: dict[str, Any] = {
            "holder": uuid.uuid4().hex,
            "host": socket.gethostname(),
            "process_space": _process_space(),
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
            "renewals": 0,
        }
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)

    def _read(self) -> dict[str, Any] | None:
        """The record in the lease file, or None if it is missing, damaged or incomplete."""
        try:
            record = stored.read_record(self._path, FORMAT_VERSION)
        except stored.DamagedError:
            return None  # A live holder writes it anew within seconds.
        return record if record and record.keys() >= self._record.keys() else None

    def _holder_is_alive(self, record: dict[str, Any]) -> bool:
        """Whether the trainer that wrote a lease still runs. A remote one must renew it in time."""
        if record["process_space"] == self._record["process_space"]:
            return _is_running(record["pid"], record["started"])
        log.info("Waiting up to %d s for the lease of %s to lapse", EXPIRY_SECONDS, record["host"])
        deadline = time.monotonic() + EXPIRY_SECONDS
        latest = self._read()
        while latest == record and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 4)
            latest = self._read()
        return latest is not None and latest != record

    def _rival(self) -> str | None:
        """Describes the trainer that the lease file names, unless that is this one or nobody."""
        other = self._read()
        if other is None or other["holder"] == self._record["holder"]:
            return None
        return _describe_holder(other)

    def _renew(self) -> None:
        """Writes the lease file, with a count that shows watchers that it has changed."""
        self._record["renewals"] += 1
        stored.write_record(self._path, FORMAT_VERSION, self._record)

    def _keep_renewing(self) -> None:
        """Renews the lease until it is released, or another trainer has taken it."""
        while not self._released.wait(RENEW_SECONDS):
            with suppress(JobError):  # The trainer's own writes will report a failing store.
                if self._rival():
                    return
                self._renew()

    def check(self) -> None:
        """Raises if another trainer has claimed the model directory. Call it before a write.

        That can happen while this process is suspended, and so fails to renew its own claim.
        """
        if rival := self._rival():
            raise UserError(f"Another trainer ({rival}) has taken over {self._model_dir}.")

    def __enter__(self) -> "Lease":
        """Claims the model directory, and starts renewing. Refuses if another trainer has it.

        Two trainers may write their claims at once, so it waits and reads the file again.
        """
        files.make_folder(self._model_dir)
        other = self._read()
        if other is not None and self._holder_is_alive(other):
            rival: str | None = _describe_holder(other)
        else:
            start = time.monotonic()
            self._renew()
            time.sleep(max(_SETTLE_WRITES * (time.monotonic() - start), _SETTLE_SECONDS))
            rival = self._rival()
        if rival:
            raise UserError(f"Another trainer ({rival}) is already running in {self._model_dir}.")
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Stops renewing, and deletes the lease file unless another trainer has taken it over."""
        self._released.set()
        self._renewer.join()
        with suppress(JobError, *files.STORAGE_ERRORS):
            if not self._rival():
                files.gfile.remove(self._path)
