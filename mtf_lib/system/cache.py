"""The folder for whatever is slow to make and safe to delete."""

import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mtf_lib.system.errors import JobError
from mtf_lib.system.progress import log

_MANIFEST_FILE = "contents.json"
# Of a larger entry, only the sizes of the files are checked when it is opened.
_MOST_CHECKED_BYTES = 2**28


def cache_folder(kind: str) -> Path:
    """The folder for one kind of cached thing, such as 'programs'. It may not exist yet."""
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("MTF_CACHE_DIR") or Path(base, "mtf_lib"), kind)


def cannot_write(folder: Path, error: OSError) -> JobError:
    """The error for a folder of the cache that is full or read-only."""
    return JobError(
        f"Cannot write to the cache {folder}: {error.strerror}. "
        "Set MTF_CACHE_DIR to use another folder."
    )


def _manifest(entry: Path) -> str:
    """The size and the checksum of each of an entry's files, as JSON."""
    paths = [path for path in sorted(entry.iterdir()) if path.name != _MANIFEST_FILE]
    sizes = {path: path.stat().st_size for path in paths}
    is_small = sum(sizes.values()) <= _MOST_CHECKED_BYTES
    manifest = {}
    for path, size in sizes.items():
        checksum = zlib.crc32(path.read_bytes()) if is_small else None
        manifest[path.name] = [size, checksum]
    return json.dumps(manifest)


def _is_intact(entry: Path) -> bool:
    """Whether a cache entry exists, and its files still match its manifest."""
    with suppress(FileNotFoundError):
        return (entry / _MANIFEST_FILE).read_bytes() == _manifest(entry).encode()
    return False


def _publish(entry: Path, draft: Path) -> None:
    """Renames a finished draft to `entry`. It replaces a damaged entry, but not an intact one.

    Both are folders in the cache. Writing a draft first keeps readers from seeing half an entry.
    """
    try:
        draft.rename(entry)
    except OSError:
        if _is_intact(entry):  # Another process was quicker.
            return
        if (entry / _MANIFEST_FILE).exists():
            log.warning("%s was damaged, and has been made again.", entry)
        shutil.rmtree(entry, ignore_errors=True)
        draft.rename(entry)


def cached(kind: str, key: str, fill: Callable[[Path], None]) -> Path:
    """The folder of the cache entry `key`, which `fill` writes if it is missing or damaged.

    Several processes may ask at once. `kind` names the part of the cache, and `fill` gets an empty
    folder to write into.
    """
    entry = cache_folder(kind) / key
    try:
        if _is_intact(entry):
            return entry
        entry.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix="draft-", dir=entry.parent))
        try:
            fill(draft)
            (draft / _MANIFEST_FILE).write_text(_manifest(draft))
            _publish(entry, draft)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        with suppress(OSError):
            if _is_intact(entry):
                return entry
        raise cannot_write(entry.parent, error) from error
    return entry
