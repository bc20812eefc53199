"""What the user sees on standard error."""

import logging
import sys
from contextlib import suppress

from mtf_lib.system.progress import Bar, log


class _ConsoleHandler(logging.Handler):
    """Writes log messages to standard error, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        """Prints a log message to standard error, above any progress bar."""
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        line = prefix + record.getMessage()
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
