"""Files on a local disk or in a store that TensorFlow can reach, such as `gs://`."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from mtf_lib.core.compat import tf
from mtf_lib.core.errors import UserError

gfile = tf.io.gfile
STORAGE_ERRORS = (OSError, tf.errors.OpError)
MAX_LINE_CHARACTERS = 2**26


def is_remote(path: str) -> bool:
    return "://" in path


def absolute(path: str) -> str:
    return path if is_remote(path) else os.path.abspath(os.path.expanduser(path))


def reason(error: BaseException) -> str:
    """A storage error's cause, without the wrapping of the operation that met it."""
    text = getattr(error, "message", None) or getattr(error, "strerror", None) or str(error)
    return text.split("}} ")[-1].split(" [Op:")[0].strip()


def read_bytes(path: str) -> bytes:
    with gfile.GFile(path, "rb") as file:
        return file.read()


def write_atomically(path: str, content: str | bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    temporary = f"{path}.{os.getpid()}.tmp"
    with gfile.GFile(temporary, "wb") as file:
        file.write(content)
    gfile.rename(temporary, path, overwrite=True)


class _RemoteFile(io.RawIOBase):
    def __init__(self, path: str) -> None:
        self._file = gfile.GFile(path, "rb")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def _open_text(path: str) -> Iterator[IO[str]]:
    try:
        with ExitStack() as stack:
            binary: Any = stack.enter_context(
                io.BufferedReader(_RemoteFile(path)) if is_remote(path) else open(path, "rb")
            )
            if path.lower().endswith(".gz"):
                binary = stack.enter_context(gzip.open(binary))
            # Bad bytes are let through here so that _check_text can name their line.
            yield stack.enter_context(io.TextIOWrapper(binary, "utf-8-sig", "surrogateescape"))
    except (*STORAGE_ERRORS, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {reason(error)}.") from error


def _check_text(path: str, text: str, first_line: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise UserError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None


def read_lines(path: str) -> Iterator[tuple[int, str]]:
    """The numbered lines of a user's text file, without their line ends."""
    with _open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise UserError(
                    f"{path}, line {number}: longer than the limit of "
                    f"{MAX_LINE_CHARACTERS:,} characters."
                )
            _check_text(path, line, number)
            yield number, line.removesuffix("\n")


def read_blocks(path: str, size: int = 2**16) -> Iterator[str]:
    """A user's text file in blocks of about `size` characters that end with a line if they can."""
    with _open_text(path) as file:
        line = 1
        while block := file.read(size) + file.readline(size):
            _check_text(path, block, line)
            line += block.count("\n")
            yield block
