"""Telling the user what is happening. All of it goes to standard error."""

import io
import logging
import re
import sys
import threading
from collections import Counter
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger("mtf_lib")
QUIET_SECONDS = 10


def summary(names: Iterable[str]) -> str:
    """All the names, with those that differ only in their numbers folded into one."""
    names = list(names)
    folded = [re.sub(r"\d+", "*", name) for name in names]
    counts = Counter(folded)
    shown = (
        f"{x} ({counts[x]})" if counts[x] > 1 else name
        for name, x in zip(names, folded, strict=True)
    )
    return ", ".join(dict.fromkeys(shown))


class Bar(tqdm):
    """With tqdm's own lock, a host that exits abruptly is warned of a leaked semaphore."""


Bar.set_lock(threading.RLock())


class _InLines(Bar):
    """For a log file, which cannot be drawn over."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None:
            log.info("%s", self)
        return False


def progress_bar(description: str, **options: Any) -> Bar:
    """A bar on a terminal. In a log file it is a line now and then, and only for slow work."""
    options |= {"desc": description, "disable": not log.isEnabledFor(logging.INFO)}
    if sys.stderr.isatty():
        return Bar(dynamic_ncols=True, **options)
    seldom = {"mininterval": QUIET_SECONDS, "delay": QUIET_SECONDS, "maxinterval": 60}
    return _InLines(file=io.StringIO(), ncols=0, **options | seldom)
