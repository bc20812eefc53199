"""The rows of a `.csv` or a `.tsv` file."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mtf_lib.data.readers.tables import SAMPLE_CHARACTERS, Columns, Row, as_table, is_filled
from mtf_lib.data.reading import Notes, Reading
from mtf_lib.system import text_files
from mtf_lib.system.errors import UserError
from mtf_lib.system.text_files import TextFormat

_SAMPLE_ROWS = 50
# Excel's way of naming the separator.
_DECLARATION = re.compile(r'"?sep=([,;|\t])"?[,;|\t]*\n', re.IGNORECASE)
# Python's reader would end a row at a carriage return. No checked text has a lone surrogate.
_HIDDEN_RETURN = "\udc0d"
# A spreadsheet has no reason to put this in quotes.
_NEEDLESSLY_QUOTED = re.compile(r'"[^",]+"')


def _text_format(path: str, reading: Reading) -> TextFormat:
    """How to decode a table's file and find its lines. Also lifts `csv`'s limit on cells.

    In a table whose rows end with carriage returns, a cell may still hold line feeds.
    """
    csv.field_size_limit(text_files.MAX_LINE_CHARACTERS + 1)
    if text_files.ends_lines_with_returns(path, reading.encoding, or_most=True):
        return TextFormat(reading.encoding, any_line_end=True)
    return reading.text_format


def _plain_rows(
    path: str, text_format: TextFormat, separator: str, skipped_lines: int = 0
) -> Iterator[Row]:
    """A row for each line, with quotes as text."""
    lines = itertools.islice(text_files.read_lines(path, text_format), skipped_lines, None)
    return ((number, line.split(separator)) for number, line in lines)


def _quoted_rows(
    path: str, text_format: TextFormat, separator: str, spaced: bool = False, skipped_lines: int = 0
) -> Iterator[Row]:
    """The rows as a spreadsheet writes them, where a cell in quotes may hold anything.

    With `spaced`, the spaces after a separator are dropped.
    """
    # These three describe the row that is being read, which may span several lines.
    first_line = skipped_lines + 1
    size = 0
    has_return = False

    def lines() -> Iterator[str]:
        """Feeds `csv` the file's lines, and stops at a row that grows past the limit."""
        nonlocal size, has_return
        for _, line in itertools.islice(
            text_files.read_lines(path, text_format), skipped_lines, None
        ):
            size += len(line) + (1 if size else 0)  # A line break inside the row counts too.
            if size > text_files.MAX_LINE_CHARACTERS:
                limit = f"{text_files.MAX_LINE_CHARACTERS:,} characters"
                raise csv.Error(f"a quote is still open after the limit of {limit}")
            has_return = has_return or "\r" in line
            yield line.replace("\r", _HIDDEN_RETURN) + "\n"

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=spaced, strict=True)
    try:
        for row in reader:
            if has_return:
                row = [cell.replace(_HIDDEN_RETURN, "\r") for cell in row]
            yield first_line, row
            first_line = skipped_lines + reader.line_num + 1
            size = 0
            has_return = False
    except csv.Error as error:
        cause = str(error).replace("unexpected end of data", "a quote is never closed")
        raise UserError(
            f"{path}, line {first_line}: {cause}. A field that holds a quote is put in quotes, "
            "and its own are doubled. If the file's quotes are all text, give --quotes text."
        ) from None


class _SeparatorFit(NamedTuple):
    """The signs that a separator is the file's own. Earlier fields weigh more in comparisons."""

    has_header: bool
    has_even_columns: bool
    has_columns: bool
    is_even_below_header: bool
    # A space follows each separator.
    is_spaced: bool


def _separator_fit(sample: str, separator: str, columns: Columns) -> _SeparatorFit:
    """How much the start of a file looks like a table when it is split at `separator`.

    The result is a tuple of signs that sorts better fits higher. `columns` says which columns are
    wanted, by which the header is recognized.
    """
    filled_rows = filter(is_filled, csv.reader(io.StringIO(sample), delimiter=separator))
    rows = list(itertools.islice(filled_rows, _SAMPLE_ROWS))
    if len(sample) >= SAMPLE_CHARACTERS:
        rows = rows[:-1] or rows  # The last may be cut short.
    header_index = columns.header_index(rows)
    first, *rest = rows[header_index:] or [[]]
    has_header = header_index is not None
    has_columns = len(first) > 1
    is_even = all(len(row) == len(first) for row in rest)
    # A space may belong to a text, but not to a column's name.
    is_spaced = has_header and has_columns and all(cell.startswith(" ") for cell in first[1:])
    return _SeparatorFit(
        has_header=has_header,
        has_even_columns=is_even and has_columns,
        has_columns=has_columns,
        is_even_below_header=is_even and has_header,
        is_spaced=is_spaced,
    )


def _guess_separator(sample: str, columns: Columns) -> tuple[str, bool]:
    """The separator that fits a sample best, and whether a space follows each."""
    fits = {separator: _separator_fit(sample, separator, columns) for separator in ",;\t"}
    best = max(fits, key=fits.__getitem__)
    return best, fits[best].is_spaced


def csv_rows(path: str, columns: Columns, notes: Notes) -> Iterator[Row]:
    """The rows of a `.csv`, whose separator is declared on its first line or else guessed.

    A spreadsheet saves `.csv` with semicolons where the comma is the decimal mark. Each row is its
    line number and its cells. `columns` holds the reading settings and the wanted columns, by which
    a header is recognized.
    """
    text_format = _text_format(path, columns.reading)
    sample = next(text_files.read_blocks(path, SAMPLE_CHARACTERS, text_format), "")
    sample = sample.replace("\0", "").replace("\r", "")
    declared = _DECLARATION.match(sample)
    separator, spaced = (declared[1], False) if declared else _guess_separator(sample, columns)
    skipped_lines = 1 if declared else 0
    if separator == "\t" and not (declared or spaced) and columns.reading.rules > 1:
        return tsv_rows(path, columns, notes)
    if columns.reading.quotes == "text":
        return _plain_rows(path, text_format, separator, skipped_lines)
    return _quoted_rows(path, text_format, separator, spaced, skipped_lines)


def _count_table_rows(path: str, rows: Iterable[Row], columns: Columns) -> int | None:
    """The number of rows of data, or None if `rows` do not make a valid table."""
    try:
        return sum(1 for _ in as_table(path, rows, columns).rows)
    except UserError:
        return None


def _first_cell_holding_rows(rows: Iterable[Row]) -> int | None:
    """The line number of the first cell with both tabs and line breaks, which may be rows."""
    for number, cells in rows:
        if any("\n" in cell and "\t" in cell for cell in cells):
            return number
    return None


def _has_quoted_cells(path: str, text_format: TextFormat, columns: Columns, notes: Notes) -> bool:
    """Whether a `.tsv` quotes cells as a spreadsheet does. In a corpus, a quote is text.

    It reads the whole file, and warns where the other reading is plausible too.
    """
    num_quoted = 0
    num_needless = 0
    for _, cells in _plain_rows(path, text_format, "\t"):
        for cell in cells:
            if cell.startswith('"'):
                num_quoted += 1
                if _NEEDLESSLY_QUOTED.fullmatch(cell):
                    num_needless += 1
    if not num_quoted:
        return False
    rows_if_quoted = _count_table_rows(path, _quoted_rows(path, text_format, "\t"), columns)
    if rows_if_quoted is None:
        return False
    if columns.reading.rules == 1:
        return True
    line = _first_cell_holding_rows(_quoted_rows(path, text_format, "\t"))
    if line is not None:
        rows_if_plain = _count_table_rows(path, _plain_rows(path, text_format, "\t"), columns)
        if rows_if_plain is not None:
            notes.warning(
                f"{path}, line {line}: quotes are read as text, which gives {rows_if_plain} "
                f"row(s). If they enclose cells, there are {rows_if_quoted}: give --quotes csv."
            )
            return False
        notes.warning(
            f"{path}, line {line}: a quote is read as opening a cell that holds tabs and line "
            "breaks. If quotes are text, give --quotes text."
        )
    elif num_needless:
        notes.warning(
            f"{num_needless} cell(s) of {path} are read without the quotes around them. If those "
            "are text, give --quotes text. If not, --quotes csv ends this warning."
        )
    return True


def tsv_rows(path: str, columns: Columns, notes: Notes) -> Iterator[Row]:
    """The rows of a `.tsv`. Unless `--quotes` says what quotes mean, the whole file decides.

    Each row is its line number and its cells. `columns` holds the reading settings and the wanted
    columns, and `notes` logs a warning if the guess is doubtful.
    """
    text_format = _text_format(path, columns.reading)
    quotes = columns.reading.quotes
    if quotes == "csv" or (quotes is None and _has_quoted_cells(path, text_format, columns, notes)):
        return _quoted_rows(path, text_format, "\t")
    return _plain_rows(path, text_format, "\t")
