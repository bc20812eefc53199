"""Holding many byte strings on disk, where they would not fit in memory."""

import functools
import os
import tempfile
import weakref
from collections.abc import Callable
from typing import IO

from mtf_lib.system.cache import cache_folder, cannot_write


class Spool:
    """A temporary file in the cache folder, which is deleted once nothing refers to its bytes."""

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        # Not the system's temporary folder, which is often in memory itself.
        folder = cache_folder("spool")
        folder.mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def keep(self, content: bytes) -> Callable[[], bytes]:
        """Writes `content`, and gives a function that reads it back, on any thread."""
        try:
            start = self._file.tell()
            size = self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise cannot_write(cache_folder("spool"), error) from error
        return lambda: os.pread(self._file.fileno(), size, start)
