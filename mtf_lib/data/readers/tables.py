"""Reading the records of a `.csv` or `.tsv` file."""

import csv
import functools
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from logging import INFO, WARNING

from mtf_lib.data.examples import Record, chosen_fields, pair_fields, prompt_field
from mtf_lib.system import text_files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

_HEADER_ROWS, _MOST_NAMES = 20, 2**16
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 50, 2**18
# Excel's way of naming the separator.
_DECLARATION = re.compile(r'"?sep=([,;|\t])"?[,;|\t]*\n', re.IGNORECASE)

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class _Wanted:
    """The columns to read.

    Attributes:
        among: Their names, if a row is a header that has them.
        parts: What a record calls them. With none, the header's own names are kept.
    """

    among: Callable[[list[str]], list[str] | None]
    parts: tuple[str, ...]

    def is_header(self, row: list[str]) -> bool:
        # Comparing millions of fields with every name would be slow.
        return len(row) <= _MOST_NAMES and bool(self.among([name.strip() for name in row]))


@dataclass(frozen=True)
class _Table:
    names: list[str]
    rows: Iterator[Row]
    titles: int = 0
    first_data: list[str] | None = None  # If there is no header.


def _is_filled(row: list[str]) -> bool:
    return bool("".join(row).strip())


def _width(row: list[str]) -> int:
    """Without the empty columns that a spreadsheet leaves on the right."""
    return next((n for n in range(len(row), 0, -1) if row[n - 1].strip()), 0)


def _quoted_rows(path: str, separator: str, spaced: bool = False, skip: int = 0) -> Iterator[Row]:
    first_line, size = skip + 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for _, line in itertools.islice(text_files.read_lines(path), skip, None):
            size += len(line) + bool(size)
            if size > text_files.MAX_LINE_CHARACTERS:
                limit = f"{text_files.MAX_LINE_CHARACTERS:,} characters"
                raise csv.Error(f"a quote is still open after the limit of {limit}")
            yield line + "\n"

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=spaced, strict=True)
    try:
        for row in reader:
            yield first_line, row
            first_line, size = skip + reader.line_num + 1, 0
    except csv.Error as error:
        cause = str(error).replace("unexpected end of data", "a quote is never closed")
        raise UserError(
            f"{path}, line {first_line}: {cause}. A field that holds a quote is put in quotes, "
            "and its own are doubled."
        ) from None


def _comma_rows(path: str, wanted: _Wanted) -> Iterator[Row]:
    """A spreadsheet saves `.csv` with semicolons where the comma is the decimal mark."""
    sample = next(text_files.read_blocks(path, _SAMPLE_CHARACTERS), "").replace("\0", "")
    if declared := _DECLARATION.match(sample):
        return _quoted_rows(path, declared[1], skip=1)

    def fit(separator: str) -> tuple[bool, ...]:
        every = filter(_is_filled, csv.reader(io.StringIO(sample), delimiter=separator))
        rows = list(itertools.islice(every, _SAMPLE_ROWS))
        if len(sample) >= _SAMPLE_CHARACTERS:
            rows = rows[:-1] or rows  # The last may be cut short.
        header = next((n for n, x in enumerate(rows[:_HEADER_ROWS]) if wanted.is_header(x)), None)
        first, *rest = rows[header:] or [[]]
        even, parted = all(len(row) == len(first) for row in rest), len(first) > 1
        named = header is not None
        # A space may belong to a text, but not to a column's name.
        spaced = named and parted and all(x.startswith(" ") for x in first[1:])
        return named, even and parted, parted, even and named, spaced

    fits = {separator: fit(separator) for separator in ",;\t"}
    separator = max(fits, key=fits.__getitem__)
    return _quoted_rows(path, separator, spaced=fits[separator][-1])


def _tab_rows(path: str, wanted: _Wanted) -> Iterator[Row]:
    """Spreadsheets quote fields, but in a corpus a quote is text. The whole file decides."""
    try:
        for _ in _table(path, _quoted_rows(path, "\t"), wanted).rows:
            pass
    except UserError:
        return ((number, line.split("\t")) for number, line in text_files.read_lines(path))
    return _quoted_rows(path, "\t")


def _fitted(path: str, rows: Iterable[Row], first: Row, width: int) -> Iterator[Row]:
    """Each with `width` columns, or else as many as the `first` has."""
    for number, row in rows:
        if len(row) != len(first[1]) and not _width(row) <= width <= len(row):
            raise UserError(
                f"{path}, line {number}: {len(row)} column(s), where line {first[0]} has "
                f"{len(first[1])}. A field that holds the separator or a line break needs quotes."
            )
        yield number, row


def _without_header(path: str, first: Row, rows: Iterable[Row], wanted: _Wanted) -> _Table:
    number, row = first
    width = _width(row)
    if width > 2 or len(row) < len(wanted.parts):
        advice = "name the columns to read with --fields"
        raise UserError(
            f"{path}, line {number}: a table of pairs has 2 columns, and this has {width}. They "
            "are parted by tabs, or in a .csv by commas or semicolons. If it begins with a header, "
            f"{advice if len(wanted.parts) > 1 else 'call the column of prompts input'}."
        )
    if width < len(wanted.parts):
        raise UserError(
            f"{path}, line {number}: '{row[0][:40]}' has no target, so it looks like a title. "
            "Delete it, or if it is a pair, put the header 'input' and 'target' above it."
        )
    fitted = _fitted(path, rows, (number, row[:width]), width)
    return _Table(["inputs", "targets"][:width], fitted, first_data=row[:width])


def _column_names(path: str, header: Row, wanted: _Wanted) -> list[str]:
    number, row = header
    names = [name.strip().lower() if wanted.parts else name.strip() for name in row]
    found = wanted.among(names) or []
    for name in (name for name in found if names.count(name) > 1):
        raise UserError(f"{path}, line {number}: two columns are named '{name}'. Rename one.")
    renamed = dict(zip(found, wanted.parts, strict=False))
    return [renamed.get(name, name) for name in names]


def _table(path: str, every: Iterable[Row], wanted: _Wanted) -> _Table:
    rows = (row for row in every if _is_filled(row[1]))
    top, place, size = [], None, 0
    for row in itertools.islice(rows, _HEADER_ROWS):
        top.append(row)
        size += len(row[1]) + sum(map(len, row[1]))
        if wanted.is_header(row[1]):
            place = len(top) - 1
        if place is not None or size > _SAMPLE_CHARACTERS:
            break
    if not top:
        return _Table([], rows)
    if place is None and wanted.parts:
        return _without_header(path, top[0], itertools.chain(top, rows), wanted)
    place = place or 0
    header, width = top[place], _width(top[place][1])
    if place and wanted.parts and _width(top[0][1]) == width <= 2:
        raise UserError(
            f"{path}, line {header[0]}: this looks like a header, but line {top[0][0]} looks like "
            "data. Delete the rows above it, or if it is data too, put a header at the top."
        )
    fitted = _fitted(path, itertools.chain(top[place + 1 :], rows), header, width)
    return _Table(_column_names(path, header, wanted), fitted, titles=place)


@functools.cache  # A file is read several times.
def _report(level: int, message: str, *values: object) -> None:
    log.log(level, message, *values)


def _counting_empty(path: str, rows: Iterable[Row]) -> Iterator[Row]:
    empty = 0
    for row in rows:
        empty += len(row[1]) > 1 and not _is_filled(row[1])
        yield row
    if empty:
        _report(INFO, "Left out %d empty row(s) of %s.", empty, path)


def table_records(
    path: str, tabs: bool, fields: Sequence[str] = (), prompts: bool = False
) -> Iterator[Record]:
    """The header is the row that has `fields`, or the usual names. Titles may stand above it.

    With `prompts` one column is enough, and a record has it as `inputs`.
    """
    if prompts:
        wanted = _Wanted(lambda names: prompt_field(names, fields), ("inputs",))
    elif fields:
        wanted = _Wanted(lambda names: chosen_fields(names, fields), ())
    else:
        wanted = _Wanted(pair_fields, ("inputs", "targets"))
    csv.field_size_limit(text_files.MAX_LINE_CHARACTERS + 1)
    rows = _tab_rows(path, wanted) if tabs else _comma_rows(path, wanted)
    table = _table(path, _counting_empty(path, rows), wanted)
    if table.titles:
        _report(WARNING, "Left out %d row(s) above the header of %s.", table.titles, path)
    if table.first_data:
        shown = tuple(text[:30] for text in table.first_data)
        _report(INFO, "The first row of %s, %s, is read as data, not a header", path, shown)
    if prompts and len(table.names) > 1:
        _report(INFO, "The prompts are column %d of %s", table.names.index("inputs") + 1, path)
    for number, row in table.rows:
        yield Record(f"{path}, line {number}", dict(zip(table.names, row, strict=False)))
