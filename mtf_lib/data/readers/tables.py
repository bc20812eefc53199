"""Reading the records of a `.csv` or `.tsv` file."""

import csv
import functools
import itertools
from collections.abc import Iterator, Sequence

from mtf_lib.data.examples import INPUT_NAMES, TARGET_NAMES, Record
from mtf_lib.system import text_files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

Row = tuple[int, list[str]]


def _quoted_rows(path: str, separator: str) -> Iterator[Row]:
    csv.field_size_limit(text_files.MAX_LINE_CHARACTERS)
    lines = (line + "\n" for _, line in text_files.read_lines(path))
    reader, first_line = csv.reader(lines, delimiter=separator, strict=True), 1
    try:
        for row in reader:
            yield first_line, row
            first_line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {first_line}: {error}. A field that holds a quote is put in quotes, "
            "and its own are doubled."
        ) from None


def _filled(rows: Iterator[Row]) -> Iterator[Row]:
    return (row for row in rows if any(field.strip() for field in row[1]))


def _tab_rows(path: str) -> Iterator[Row]:
    """Spreadsheets quote fields, but in a corpus a quote is text. The whole file decides."""
    try:
        quoted = len({len(row) for _, row in _filled(_quoted_rows(path, "\t"))}) == 1
    except UserError:
        quoted = False
    if quoted:
        return _quoted_rows(path, "\t")
    return ((number, line.split("\t")) for number, line in text_files.read_lines(path))


def _separator(path: str) -> str:
    """A spreadsheet saves `.csv` with semicolons where the comma is the decimal mark."""
    lines = itertools.islice((line for _, line in text_files.read_lines(path) if line.strip()), 100)
    sample = [line + "\n" for line in lines]
    csv.field_size_limit(text_files.MAX_LINE_CHARACTERS)
    for separator in ",;\t":
        # The last row of the sample may be cut short.
        widths = [len(row) for row in csv.reader(sample, delimiter=separator)][:50]
        if len(set(widths)) == 1 and widths[0] > 1:
            return separator
    return next((separator for separator in ",;\t" if separator in "".join(sample[:1])), ",")


def _trimmed(row: list[str]) -> list[str]:
    """Without the empty columns that a spreadsheet leaves to the right of a pair."""
    return row if "".join(row[2:]).strip() else row[:2]


@functools.cache  # A file is read several times.
def _report_no_header(path: str, *first: str) -> None:
    log.info("The first row of %s, %s, is read as a pair. For a header, give --fields", path, first)


def _names(path: str, first: Row, named: bool) -> list[str] | None:
    """The names of the columns, if the first row is a header."""
    number, row = first
    plain = [name.strip().lower() for name in row]
    if named:
        return [name.strip() for name in row]
    found = [
        next((name for name in usual if name in plain), None)
        for usual in (INPUT_NAMES, TARGET_NAMES)
    ]
    if all(found):
        renamed = dict(zip(found, ("inputs", "targets"), strict=True))
        return [renamed.get(name, name) for name in plain]
    if len(_trimmed(row)) != 2:
        raise UserError(
            f"{path}, line {number}: a table of pairs has 2 columns, and this has {len(row)}. "
            "If it begins with a header, name the columns to read with --fields."
        )
    if not plain[1]:
        raise UserError(
            f"{path}, line {number}: '{row[0][:40]}' has no target, so it looks like a title. "
            "Delete it, or if it is a pair, put the header 'input' and 'target' above it."
        )
    _report_no_header(path, row[0][:30], row[1][:30])
    return None


def table_records(path: str, tabs: bool, fields: Sequence[str] = ()) -> Iterator[Record]:
    """With `fields` the first row is a header. Otherwise it is one if it has the usual names."""
    rows = _filled(_tab_rows(path) if tabs else _quoted_rows(path, _separator(path)))
    first = next(rows, None)
    if first is None:
        return
    names = _names(path, first, bool(fields))
    if names is None:
        names = ["inputs", "targets"]
        rows = ((number, _trimmed(row)) for number, row in itertools.chain([first], rows))
    for number, row in rows:
        if len(row) != len(names):
            raise UserError(
                f"{path}, line {number}: {len(row)} column(s), where line {first[0]} has "
                f"{len(names)}. A field that holds the separator or a line break needs quotes."
            )
        yield Record(f"{path}, line {number}", dict(zip(names, row, strict=True)))
