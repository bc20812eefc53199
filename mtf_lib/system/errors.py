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


class StepDoesNotFit(UserError):
    """A step needs more memory than there is. Its message is the `problem`, and general advice.

    Attributes:
        needed: The bytes for each of the host's `devices`.
    """

    def __init__(self, step_name: str, shortage: str, needed: int, devices: int) -> None:
        self.step_name = step_name
        self.problem = f"The {step_name} step {shortage}"
        self.needed = needed
        self.devices = devices
        super().__init__(
            f"{self.problem} Raise Update.microbatches, lower batch_size, or split the model over "
            "more machines."
        )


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
