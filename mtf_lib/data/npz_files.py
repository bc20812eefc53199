"""Reading `.npz` files, whose arrays may be larger than memory."""

import hashlib
import math
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mtf_lib.system import cache, files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

MOST_BYTES_IN_MEMORY = 2**30
# Each mapped array keeps a file open, which is not worth it for a small one.
_ALWAYS_IN_MEMORY = 2**20
_CHUNK_VALUES = 2**20


def in_chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Runs of an array's rows, each small enough to copy."""
    rows = max(_CHUNK_VALUES // max(math.prod(array.shape[1:]), 1), 1)
    return (np.asarray(array[start : start + rows]) for start in range(0, len(array), rows))


class _Arrays(Mapping[str, np.ndarray]):
    """The arrays of an open file. A large one is unpacked into the cache, and mapped from there."""

    def __init__(self, archive: zipfile.ZipFile, path: str, is_held: Callable[[int], bool]) -> None:
        self._is_held = is_held
        self._archive = archive
        self._path = path
        self._members = {x.filename.removesuffix(".npy"): x for x in archive.infolist()}
        # Seeking there would look like a failure of the storage.
        if any(x.header_offset < 0 for x in self._members.values()):
            raise zipfile.BadZipFile("a part of it is missing")

    def __getitem__(self, name: str) -> np.ndarray:
        member = self._members[name]
        if self._is_held(member.file_size):
            with self._archive.open(member) as file:
                return np.lib.format.read_array(file, allow_pickle=False)

        def unpack(folder: Path) -> None:
            log.info("Unpacking '%s' of %s into the cache", name, self._path)
            with self._archive.open(member) as packed, open(folder / "array.npy", "wb") as file:
                shutil.copyfileobj(packed, file)

        identity = ascii((self._path, name, member.CRC, member.file_size))
        folder = cache.cached("arrays", hashlib.sha256(identity.encode()).hexdigest()[:32], unpack)
        return np.lib.format.open_memmap(folder / "array.npy", mode="r")

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)


class NpzReader:
    """Reads the files of one data set. Its arrays stay on disk once they have filled their room."""

    def __init__(self) -> None:
        self._room = MOST_BYTES_IN_MEMORY

    def _takes_room(self, size: int) -> bool:
        """Whether an array of that many bytes is to be held in memory."""
        fits = size <= max(self._room, _ALWAYS_IN_MEMORY)
        self._room -= size if fits else 0
        return fits

    @contextmanager
    def opened(self, path: str) -> Iterator[Mapping[str, np.ndarray]]:
        """The arrays of an `.npz` file. Failures to read them, inside, become messages."""
        try:
            with files.opened(path) as file:
                if not zipfile.is_zipfile(file):
                    raise UserError(f"{path} is not an .npz file, which a model of arrays reads.")
                with zipfile.ZipFile(file) as archive:
                    yield _Arrays(archive, path, self._takes_room)
        except UserError:
            raise
        except MemoryError:
            raise UserError(f"The arrays of {path} do not fit in memory.") from None
        except files.STORAGE_ERRORS as error:
            raise files.input_error(path, error) from error
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(f"Cannot read {path}: {files.reason(error)}.") from error

    def read(self, path: str, name: str) -> np.ndarray:
        """One array of a file."""
        with self.opened(path) as arrays:
            return arrays[name]
