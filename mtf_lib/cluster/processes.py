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
from contextlib import suppress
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
    """A program to run, whose arguments go to it as they are, through no shell.

    Attributes:
        label: Put before each line of its standard error.
        environment: Variables that it gets beside those of this process.
        stop: Run this to ask it to stop. The default is to send it SIGTERM.
    """

    arguments: Sequence[str]
    label: str = ""
    environment: Mapping[str, str] = field(default_factory=dict)
    stop: "Command | None" = None

    def __str__(self) -> str:
        """The command as one would type it in a shell, after its environment variables."""
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        return " ".join([*settings, shlex.join(self.arguments)])

    def start(self) -> subprocess.Popen[str]:
        """Starts the program, with its output in pipes. On Linux it dies with this process."""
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
    """Asks Linux to kill the calling process when its parent ends."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def _relay(source: IO[str] | None, target: IO[str], label: str) -> threading.Thread:
    """Starts a thread that copies lines to `target`. With a label, it drops the blank ones."""

    def copy() -> None:
        for line in source or ():
            if not label or line.strip():
                # If nobody reads on, the process must still be read, or it would block.
                with suppress(OSError):
                    target.write(f"[{label}] {line.rstrip()}\n" if label else line)
                    target.flush()

    thread = threading.Thread(target=copy, daemon=True)
    thread.start()
    return thread


def _first_failure(commands: Sequence[Command], return_codes: Sequence[int | None]) -> int:
    """The exit status of the first command that has failed, or 0. It logs a death by signal."""
    for command, code in zip(commands, return_codes, strict=True):
        if not code:
            continue
        if code > 0:
            return code
        signal_number = -code
        log.info("[%s] Killed by %s", command.label, signal.Signals(signal_number).name)
        return SIGNALLED + signal_number
    return 0


def _ask_to_stop(command: Command, process: subprocess.Popen[str]) -> None:
    """Runs the command's own way to stop, or else sends its process SIGTERM."""
    if command.stop:
        run_together([command.stop])
    else:
        process.terminate()


def _wait_for_all(
    commands: Sequence[Command],
    processes: Sequence[subprocess.Popen[str]],
    stop: StopRequest | None,
) -> int:
    """Waits until all processes have ended, or until a grace period after the first failure.

    Returns the exit status of that failure, or 0. Once `stop` has caught SIGTERM or Ctrl-C, each
    process is asked to stop.
    """
    status = 0
    deadline = float("inf")
    asked_to_stop = False
    while time.monotonic() < deadline:
        return_codes = [process.poll() for process in processes]
        if not status and any(return_codes):
            status = _first_failure(commands, return_codes)
            deadline = time.monotonic() + _GRACE_SECONDS
        if None not in return_codes:
            break
        if stop and stop.number and not asked_to_stop:
            asked_to_stop = True
            for command, process in zip(commands, processes, strict=True):
                _ask_to_stop(command, process)
        time.sleep(0.05)
    return status


def run_together(commands: Sequence[Command], stop: StopRequest | None = None) -> int:
    """Runs commands side by side, and returns the status of the first failure, or 0.

    A signal that `stop` receives is passed on to them. Results on standard output get no label.
    """
    processes = [command.start() for command in commands]
    relays = []
    for command, process in zip(commands, processes, strict=True):
        relays.append(_relay(process.stdout, sys.stdout, label=""))
        relays.append(_relay(process.stderr, sys.stderr, command.label))
    try:
        return _wait_for_all(commands, processes, stop)
    finally:
        for process in processes:
            process.kill()
            process.wait()
        for relay in relays:
            relay.join(_GRACE_SECONDS)
