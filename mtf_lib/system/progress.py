"""Telling the user what is happening. All of it goes to standard error."""

import logging
import re
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger("mtf_lib")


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


def progress_bar(description: str, **options: Any) -> tqdm:
    """A bar on a terminal. In a log file it is redrawn seldom, and only for slow work."""
    if not sys.stderr.isatty():
        options |= {"mininterval": 10, "maxinterval": 60, "delay": 10}
    hidden = not log.isEnabledFor(logging.INFO)
    return tqdm(desc=description, disable=hidden, dynamic_ncols=True, **options)
