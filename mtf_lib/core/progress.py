"""Telling the user what is happening. All of it goes to standard error."""

import logging
import sys
from typing import Any

from tqdm import tqdm

log = logging.getLogger("mtf_lib")


def progress_bar(description: str, **options: Any) -> tqdm:
    """A bar on a terminal. In a log file it is redrawn seldom, and only for slow work."""
    if not sys.stderr.isatty():
        options |= {"mininterval": 10, "maxinterval": 60, "delay": 10}
    hidden = not log.isEnabledFor(logging.INFO)
    return tqdm(desc=description, disable=hidden, dynamic_ncols=True, **options)
