"""Errors that are reported as one message, without a traceback."""

import difflib
from collections.abc import Iterable

# Exit statuses. That of a signal is added to SIGNALLED, as shells do.
FAILED = 1
BAD_INPUT = 2
SIGNALLED = 128


class UserError(ValueError):
    """A mistake in a setting or a file. The message names the cause."""


class SharedError(UserError):
    """A user's mistake that all hosts raise at the same point, so that they can still save."""


class JobError(RuntimeError):
    """The machine, the storage or another host failed. Running the job again may succeed."""


class Interrupted(Exception):
    """A signal ended the job, in good order."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean ...?" if `name` looks like a slip for a known name."""
    matches = difflib.get_close_matches(name, sorted(known), n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""
