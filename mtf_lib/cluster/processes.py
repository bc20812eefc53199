"""Runs commands side by side, labels what they print, and ends all if one fails."""

import ctypes
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO

from mtf_lib.cluster.signals import StopRequest
from mtf_lib.system.errors import SIGNALLED, UserError
from mtf_lib.system.progress import log

# Time for the others to say why they stop, or to finish stopping.
_GRACE_SECONDS = 5
_SET_PARENT_DEATH_SIGNAL = 1


@dataclass(frozen=True)
class Command:
    """Arguments that go to the program as they are, through no shell.

    Attributes:
        stop: Run this to ask it to stop. The default is to send it SIGTERM.
    """

    arguments: Sequence[str]
    label: str = ""
    environment: Mapping[str, str] = field(default_factory=dict)
    stop: "Command | None" = None

    def __str__(self) -> str:
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        return " ".join([*settings, shlex.join(self.arguments)])

    def start(self) -> subprocess.Popen[str]:
        try:
            return subprocess.Popen(
                self.arguments,
                env={**os.environ, **self.environment},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
                # Ctrl-C must not cut the connection over which a remote job reports its end.
                start_new_session=self.stop is not None,
                preexec_fn=_die_with_parent if sys.platform == "linux" else None,
            )
        except OSError as error:
            raise UserError(f"Cannot run {self.arguments[0]}: {error.strerror}.") from error


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def _relay(source: IO[str] | None, target: IO[str], label: str) -> threading.Thread:
    def copy() -> None:
        for line in source or ():
            if not label or line.strip():
                target.write(f"[{label}] {line.rstrip()}\n" if label else line)
                target.flush()

    thread = threading.Thread(target=copy, daemon=True)
    thread.start()
    return thread


def run_together(commands: Sequence[Command], stop: StopRequest | None = None) -> int:
    """Returns the status of the first failure, or 0. Results on standard output get no label."""
    processes = [command.start() for command in commands]
    relays = [_relay(process.stdout, sys.stdout, "") for process in processes]
    pairs = list(zip(commands, processes, strict=True))
    relays += [_relay(process.stderr, sys.stderr, command.label) for command, process in pairs]
    status, end, stopping = 0, float("inf"), False
    try:
        while time.monotonic() < end:
            codes = [process.poll() for process in processes]
            for command, code in zip(commands, codes, strict=True):
                if code and not status:
                    status = code if code > 0 else SIGNALLED - code
                    end = time.monotonic() + _GRACE_SECONDS
                    if code < 0:
                        log.info("[%s] Killed by %s", command.label, signal.Signals(-code).name)
            if None not in codes:
                break
            if stop and stop.number and not stopping:
                stopping = True
                for command, process in pairs:
                    if command.stop:
                        run_together([command.stop])
                    else:
                        process.terminate()
            time.sleep(0.05)
    finally:
        for process in processes:
            process.kill()
            process.wait()
        for relay in relays:
            relay.join(_GRACE_SECONDS)
    return status
