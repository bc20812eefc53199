"""Users' text files, which may be gzipped. A fault is named with its line."""

import gzip
import io
import math
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import PurePosixPath
from typing import IO, Any

from mtf_lib.system.errors import UserError
from mtf_lib.system.files import STORAGE_ERRORS, gfile, is_remote, reason

MAX_LINE_CHARACTERS = 2**26
_NOT_TEXT = {
    "a spreadsheet. Save it as CSV, in UTF-8": ".xlsx .xlsm .xls .ods .numbers",
    "packed in a way other than gzip. Unpack it": ".zip .tar .tgz .bz2 .xz .zst .7z .rar",
    "binary data. Convert it to JSON Lines": ".parquet .arrow .feather .tfrecord .npy .npz .pkl",
    "a formatted document. Save it as plain text, in UTF-8": ".pdf .doc .docx .odt .rtf .epub",
    "an image, where text is needed": ".png .jpg .jpeg .gif .webp .bmp .tif .tiff",
}


def suffix(path: str) -> str:
    """In lower case, and without `.gz`."""
    return PurePosixPath(path.lower().removesuffix(".gz")).suffix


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
def open_bytes(path: str) -> Iterator[Any]:
    """Unpacks a `.gz` file as it is read."""
    with ExitStack() as stack:
        raw = _RemoteFile(path) if is_remote(path) else io.FileIO(path)
        file = stack.enter_context(io.BufferedReader(raw))
        yield stack.enter_context(gzip.open(file)) if path.lower().endswith(".gz") else file


@contextmanager
def _open_text(path: str) -> Iterator[IO[str]]:
    ending = suffix(path)
    for what in (what for what, endings in _NOT_TEXT.items() if ending in endings.split()):
        raise UserError(f"{path} is {what}.")
    try:
        # Bad bytes are let through here so that check_text can name their line.
        with open_bytes(path) as raw, io.TextIOWrapper(raw, "utf-8-sig", "surrogateescape") as file:
            yield file
    except (*STORAGE_ERRORS, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {reason(error)}.") from error


def check_text(path: str, text: str, first_line: int) -> None:
    if first_line == 1 and "\0" in text[:4]:
        raise UserError(f"{path} is binary or UTF-16, not UTF-8 text. Save the file as UTF-8.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise UserError(
            f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8."
        ) from None


def read_lines(path: str) -> Iterator[tuple[int, str]]:
    """The numbered lines of a user's text file, without their line ends."""
    with _open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            line = line.removesuffix("\n")
            if len(line) > MAX_LINE_CHARACTERS:
                raise UserError(
                    f"{path}, line {number}: longer than the limit of "
                    f"{MAX_LINE_CHARACTERS:,} characters."
                )
            check_text(path, line, number)
            yield number, line


def read_blocks(path: str, size: int = 2**16) -> Iterator[str]:
    """A user's text file in blocks of about `size` characters that end with a line if they can."""
    with _open_text(path) as file:
        line = 1
        while block := file.read(size) + file.readline(size):
            check_text(path, block, line)
            line += block.count("\n")
            yield block


def read_text(path: str, most: float = math.inf, advice: str = "") -> str:
    """The whole of a file that has at most `most` characters."""
    blocks, size = [], 0
    for block in read_blocks(path):
        blocks.append(block)
        if (size := size + len(block)) > most:
            raise UserError(f"{path} is longer than the limit of {most:,} characters.{advice}")
    return "".join(blocks)
