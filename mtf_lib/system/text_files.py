"""Users' text files, which may be compressed. A fault is named with its line."""

import codecs
import gzip
import io
import itertools
import math
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

from mtf_lib.system import files
from mtf_lib.system.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_LINE_CHARACTERS = 2**26
COMPRESSIONS = (".gz", ".zst")
# Large corpora are packed with a window of up to 2 GiB, which the default would refuse.
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
_SAMPLE_BYTES = 2**20
_BYTE_ORDER_MARK = "\ufeff"
# Bytes that cannot be decoded become a lone surrogate, so that `check_text` can name their line.
_MARK_BAD_BYTES = "mtf_lib.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\udcff", error.end))
# What a file is, and the suffixes that say so.
_NOT_TEXT = {
    "a spreadsheet, where plain text is needed. Save it as CSV": ".xlsx .xlsm",
    "a spreadsheet that we cannot read. Save it as CSV or .xlsx": ".xls .xlsb .ods .numbers",
    "packed in a way other than gzip or zstd. Unpack it": ".zip .tar .tgz .bz2 .xz .7z .rar",
    "a table, where plain text is needed": ".parquet .arrow .feather",
    "binary data. Convert it to JSON Lines": ".tfrecord .npy .npz .pkl",
    "a formatted document. Save it as plain text, in UTF-8": ".pdf .doc .docx .odt .rtf .epub",
    "an image, where text is needed": ".png .jpg .jpeg .gif .webp .bmp .tif .tiff",
}


@dataclass(frozen=True)
class TextFormat:
    """How the bytes of a file become lines.

    Attributes:
        encoding: A codec's name. None is UTF-8.
        any_line_end: A lone carriage return ends a line even in a file that has line feeds.
    """

    encoding: str | None = None
    any_line_end: bool = False


UTF_8 = TextFormat()


def check_encoding(encoding: object) -> None:
    """Refuses an `--encoding` that is neither None nor the name of a text codec."""
    try:
        if encoding is not None:
            io.TextIOWrapper(io.BytesIO(), encoding)  # type: ignore[arg-type]
    except (LookupError, TypeError, ValueError):
        raise UserError(
            f"--encoding {encoding!r} is no text encoding that Python knows. Usual ones are "
            "cp1252, latin-1, utf-16, shift_jis and gb18030."
        ) from None


def suffix(path: str) -> str:
    """A file's suffix in lower case, apart from a compression's: '.csv' for 'DATA.CSV.gz'."""
    name = PurePosixPath(path.lower())
    return PurePosixPath(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix


class _RemoteFile(io.RawIOBase):
    """A file in a store such as `gs://`, with the interface that Python's `io` classes expect."""

    def __init__(self, path: str) -> None:
        self._file = files.gfile.GFile(path, "rb")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._file.seek(offset, whence)
        return self._file.tell()

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def open_bytes(path: str) -> Iterator[Any]:
    """Opens a local or remote file for reading bytes. A `.gz` or `.zst` file is unpacked."""
    with ExitStack() as stack:
        raw = _RemoteFile(path) if files.is_remote(path) else io.FileIO(path)
        file: Any = stack.enter_context(io.BufferedReader(raw))
        if path.lower().endswith(".gz"):
            file = stack.enter_context(gzip.open(file))
        elif path.lower().endswith(".zst"):
            file = stack.enter_context(zstd.open(file, options=_ZSTD_OPTIONS))
        yield file


UNPACKING_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error, zstd.ZstdError)


@contextmanager
def reading_bytes(path: str) -> Iterator[Any]:
    """Opens a file with `open_bytes`, and reports whatever goes wrong with the file's name."""
    try:
        with files.reading_input(path), open_bytes(path) as file:
            yield file
    except UNPACKING_ERRORS as error:
        raise UserError(f"Cannot read {path}: {error}.") from error


def ends_lines_with_returns(path: str, encoding: str | None, or_most: bool = False) -> bool:
    """Whether lines end with a lone carriage return, as a Mac's Excel writes them.

    That is so if the file's start has no line feed, or only one that an editor has added after
    several such lines. With `or_most`, it is enough that most lines end that way.
    """
    with reading_bytes(path) as file:
        sample = file.read(_SAMPLE_BYTES).decode(encoding or "utf-8", "replace")
    line_feeds = sample.count("\n")
    lone_returns = sample.count("\r") - sample.count("\r\n") - sample.count("\r\r\n")
    has_inner_line_feed = "\n" in sample.removesuffix("\n")
    return lone_returns > line_feeds and (or_most or not has_inner_line_feed)


def _check_suffix(path: str) -> None:
    """Refuses a file whose suffix says that it holds something other than text."""
    file_suffix = suffix(path)
    for description, suffixes in _NOT_TEXT.items():
        if file_suffix in suffixes.split():
            raise UserError(f"{path} is {description}.")


@contextmanager
def _open_text(path: str, form: TextFormat) -> Iterator[IO[str]]:
    """Opens a user's text file. Bytes that cannot be decoded are marked for `check_text`.

    `form` gives the encoding, and says whether a lone carriage return always ends a line.
    """
    _check_suffix(path)
    any_line_end = form.any_line_end or (
        not files.is_pipe(path) and ends_lines_with_returns(path, form.encoding)
    )
    newline = None if any_line_end else "\n"
    try:
        with (
            reading_bytes(path) as raw,
            io.TextIOWrapper(raw, form.encoding or "utf-8", _MARK_BAD_BYTES, newline) as file,
        ):
            yield file
    except UnicodeError as error:  # UTF-16 with no byte order mark.
        raise UserError(f"{path} is not {form.encoding}: {error}. See --encoding.") from None


def check_text(path: str, text: str, first_line: int, encoding: str | None = None) -> None:
    """Refuses text that was decoded with the wrong codec. It begins on `first_line` of `path`."""
    name = encoding or "UTF-8"
    if first_line == 1 and "\0" in text[:4]:
        raise UserError(
            f"{path} is binary or UTF-16, not {name} text. For UTF-16, give --encoding utf-16."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise UserError(
            f"{path}, line {line}: this is not {name}. Name the encoding of data with "
            "--encoding, such as cp1252 or utf-16, or save the file as UTF-8."
        ) from None


def read_lines(path: str, form: TextFormat = UTF_8) -> Iterator[tuple[int, str]]:
    """The numbered lines of a user's text file, without their line ends.

    `form` gives the encoding, and says whether a lone carriage return always ends a line.
    """
    with _open_text(path, form) as file:
        for number in itertools.count(1):
            # The room is for a byte order mark, and for CRLF.
            line = file.readline(MAX_LINE_CHARACTERS + 3)
            if number == 1:
                line = line.removeprefix(_BYTE_ORDER_MARK)
            if not line:
                return
            line = line.removesuffix("\n")
            if len(line.removesuffix("\r")) > MAX_LINE_CHARACTERS:
                raise UserError(
                    f"{path}, line {number}: longer than the limit of "
                    f"{MAX_LINE_CHARACTERS:,} characters."
                )
            check_text(path, line, number, form.encoding)
            yield number, line.rstrip("\r")


def read_blocks(path: str, size: int = 2**16, form: TextFormat = UTF_8) -> Iterator[str]:
    """A user's text file in blocks of about `size` characters that end with a line if they can.

    `form` gives the encoding, and says whether a lone carriage return always ends a line.
    """
    with _open_text(path, form) as file:
        line_number = 1
        first_character = file.read(1).removeprefix(_BYTE_ORDER_MARK)
        start = first_character + file.read(size - len(first_character))
        while start:
            block = _complete_block(start, file, size)
            check_text(path, block, line_number, form.encoding)
            line_number += block.count("\n")
            yield block
            start = file.read(size)


def _complete_block(start: str, file: IO[str], size: int) -> str:
    """Reads on from the text `start` to `size` characters, and then to the end of the line.

    CRLF counts as one character, so that line ends have no say in where a block ends.
    """
    block = _with_line_feeds(start, file)
    while len(block) < size:
        more = file.read(size - len(block))
        if not more:
            break
        block += _with_line_feeds(more, file)
    return block + _with_line_feeds(file.readline(size), file)


def _with_line_feeds(text: str, file: IO[str]) -> str:
    """`text` with CRLF as a line feed. It takes from `file` the rest of a CRLF that was cut."""
    if text.endswith("\r"):
        text += file.read(1)
    return text.replace("\r\n", "\n")


def read_text(
    path: str, most: float = math.inf, advice: str = "", encoding: str | None = None
) -> str:
    """The whole text of a file of settings or of JSON.

    One with more than `most` characters is refused, in a message that ends with `advice`.
    """
    blocks = []
    size = 0
    for block in read_blocks(path, form=TextFormat(encoding, any_line_end=True)):
        blocks.append(block)
        size += len(block)
        if size > most:
            raise UserError(f"{path} is longer than the limit of {most:,} characters.{advice}")
    return "".join(blocks)


def decode_text(path: str, content: bytes) -> str:
    """Decodes the bytes of the UTF-8 file at `path`, with the same checks as `read_text`."""
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", _MARK_BAD_BYTES).read()
    check_text(path, text, first_line=1)
    return text
