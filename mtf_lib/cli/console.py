"""What the user sees on standard error."""

import logging
import sys
from contextlib import suppress

from mtf_lib.system.progress import Bar, log


class _ConsoleHandler(logging.Handler):
    """Writes log messages to standard error, above any progress bar."""

    def __init__(self) -> None:
        super().__init__()
        self._said_of_data: set[tuple[object, str]] = set()

    def emit(self, record: logging.LogRecord) -> None:
        """Prints a message, unless the command has already said it of the same data."""
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        line = prefix + record.getMessage()
        # A command reads its files twice if it trains a vocabulary on them.
        if patterns := getattr(record, "patterns", None):
            if (patterns, line) in self._said_of_data:
                return
            self._said_of_data.add((patterns, line))
        with suppress(OSError):  # A job outlives the terminal that it was started from.
            if sys.stderr.isatty():
                Bar.write(line, sys.stderr)
            else:
                print(line, file=sys.stderr, flush=True)


def show_log() -> None:
    """Sends our log, from the level INFO up, to standard error and nowhere else."""
    log.handlers = [_ConsoleHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)
