"""The folder for whatever is slow to make and safe to delete."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from mtf_lib.system.errors import JobError


def cache_folder(kind: str) -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("MTF_CACHE_DIR") or Path(base, "mtf_lib"), kind)


def cached(kind: str, key: str, fill: Callable[[Path], None]) -> Path:
    """The cache entry `key`, which `fill` writes if it is missing. Safe across processes."""
    entry = cache_folder(kind) / key
    if entry.exists():
        return entry
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix="draft-", dir=entry.parent))
        try:
            fill(draft)
            draft.rename(entry)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        if not entry.exists():  # If it does, another process was quicker.
            raise JobError(
                f"Cannot write to the cache {entry.parent}: {error.strerror}. "
                "Set MTF_CACHE_DIR to use another folder."
            ) from error
    return entry
