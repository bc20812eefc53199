"""Telling the user what is happening. All of it goes to standard error."""

import io
import logging
import re
import sys
import threading
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger("mtf_lib")
# In a log file, progress is reported after this long, and then at most this often.
QUIET_SECONDS = 10


def summarize_names(names: Iterable[str]) -> str:
    """Lists names in one line, and merges those that differ only in their numbers.

    `block_0/query`, `block_1/query` and `embedding` give "block_*/query (2), embedding".
    """
    names_by_pattern: dict[str, list[str]] = {}
    for name in names:
        pattern = re.sub(r"\d+", "*", name)
        names_by_pattern.setdefault(pattern, []).append(name)
    return ", ".join(
        f"{pattern} ({len(group)})" if len(group) > 1 else group[0]
        for pattern, group in names_by_pattern.items()
    )


class Bar(tqdm):
    """A progress bar that locks against threads only.

    With tqdm's own lock, a host that exits abruptly is warned of a leaked semaphore.
    """


Bar.set_lock(threading.RLock())


class _LoggedBar(Bar):
    """A progress bar that logs a line for each update, since a log file cannot be drawn over."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        """Logs the bar as a line. tqdm gives a `msg` only to clear it, which a log cannot do."""
        if msg is None:
            log.info("%s", self)
        return False


def progress_bar(description: str, **options: Any) -> Bar:
    """A bar on a terminal. In a log file it is a line now and then, and only for slow work."""
    options |= {"desc": description, "disable": not log.isEnabledFor(logging.INFO)}
    if sys.stderr.isatty():
        return Bar(dynamic_ncols=True, **options)
    timing = {"mininterval": QUIET_SECONDS, "delay": QUIET_SECONDS, "maxinterval": 60}
    return _LoggedBar(file=io.StringIO(), ncols=0, **options | timing)
