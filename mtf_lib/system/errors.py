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


class DoesNotFit(UserError):
    """A job needs more memory than there is. Its message is the `problem`, and general advice.

    Attributes:
        needed: The bytes that each device would need, and `limit` those that it has.
    """

    def __init__(self, problem: str, needed: int, limit: int) -> None:
        super().__init__(
            f"{problem} Raise Update.microbatches, lower batch_size, or split the model over more "
            "machines."
        )
        self.problem = problem
        self.needed = needed
        self.limit = limit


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
