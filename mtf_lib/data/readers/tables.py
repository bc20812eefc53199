"""From the rows of a table to records: finding its header, and checking its columns."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from mtf_lib.data.fields import (
    Fields,
    is_telling,
    matching,
    named_among,
    pair_fields,
    prompt_fields,
)
from mtf_lib.data.reading import Notes, Reading
from mtf_lib.data.records import Record
from mtf_lib.system.errors import UserError

HEADER_ROWS, SAMPLE_CHARACTERS = 20, 2**18
_MOST_NAMES = 2**16
# What people and pandas call a column that numbers the rows.
_INDEX_NAME = re.compile(r"(\w+[_ ])?(id|idx|index)|#|unnamed: 0", re.IGNORECASE)
_ORIGIN_NAME = re.compile(r"url|source|path|file(name)?|meta(data)?|date|timestamp", re.IGNORECASE)

# The number of its first line, and its cells.
Row = tuple[int, list[str]]


def is_filled(cells: Sequence[str]) -> bool:
    return bool("".join(cells).strip())


def _is_about_a_row(name: str) -> bool:
    return bool(_INDEX_NAME.fullmatch(name) or _ORIGIN_NAME.fullmatch(name))


def _width(cells: Sequence[str]) -> int:
    """Without the empty columns that a spreadsheet leaves on the right."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)


@dataclass(frozen=True)
class Columns:
    """Which columns of a table are wanted: those of examples or, with `prompts`, of prompts."""

    reading: Reading
    prompts: bool = False

    @property
    def are_named(self) -> bool:
        """Whether the user has named them, so that the table must have a header."""
        return bool(self.reading.fields) and not self.prompts

    def _in_header(self, names: Sequence[str]) -> Fields | None:
        if len(names) > _MOST_NAMES:  # Comparing millions of cells with every name would be slow.
            return None
        if self.prompts:
            return prompt_fields(names, self.reading.fields, self.reading.rules)
        if self.are_named:
            return named_among(names, self.reading.fields)
        return pair_fields(names, self.reading.rules)

    def _around_text(self, names: Sequence[str]) -> Fields | None:
        """Documents, if a column is `text`. One after it, and no other, is likely its target."""
        if self.prompts or self.are_named or self.reading.rules == 1 or len(names) > _MOST_NAMES:
            return None
        text = matching(names, ["text"])
        if text is None:
            return None
        first, *others = filter(None, names)
        has_target = first == text and len(others) == 1 and not _is_about_a_row(others[0])
        return Fields(text, others[0] if has_target else None)

    def among(self, names: Sequence[str]) -> Fields | None:
        """The wanted ones, among the names of a header."""
        return self._in_header(names) or self._around_text(names)

    def header_place(self, rows: Sequence[Sequence[str]]) -> int | None:
        """Which of a table's first rows is its header, if any is."""
        rows = [[cell.strip() for cell in cells] for cells in rows[:HEADER_ROWS]]
        for place, cells in enumerate(rows):
            if self._in_header(cells):
                return place
        for place, cells in enumerate(rows):
            # Below a row as wide as itself, the word 'text' is data.
            if self._around_text(cells) and all(_width(x) < _width(cells) for x in rows[:place]):
                return place
        return None


@dataclass(frozen=True)
class Table:
    """The rows of data, and what their columns are called.

    Attributes:
        fields: None if the user has named them.
        titles: How many rows stand above the header.
        first_data: The first row, if there is no header.
    """

    names: list[str]
    fields: Fields | None
    rows: Iterator[Row]
    titles: int = 0
    first_data: list[str] | None = None


def _fitted(path: str, rows: Iterable[Row], first: Row, width: int) -> Iterator[Row]:
    """Each with `width` columns, or else as many as the `first` has."""
    for number, row in rows:
        if len(row) != len(first[1]) and not _width(row) <= width <= len(row):
            raise UserError(
                f"{path}, line {number}: {len(row)} column(s), where line {first[0]} has "
                f"{len(first[1])}. A field that holds the separator or a line break needs quotes."
            )
        yield number, row


def _check_not_numbered(path: str, top: Sequence[Row]) -> None:
    """Refuses an unknown header over two columns, of which one only numbers the rows."""
    (number, header), *below = top
    for index, other in (0, 1), (1, 0):
        name, text = header[index].strip(), header[other].strip()
        numbers = [cells[index].strip() for _, cells in below if len(cells) > index]
        is_numbered = bool(numbers) and all(any(map(str.isdecimal, x)) for x in numbers)
        if is_numbered and (not name or _INDEX_NAME.fullmatch(name)):
            raise UserError(
                f"{path}, line {number}: this looks like a header, whose column '{name}' numbers "
                f"the rows. For documents, give --fields '{text[:40]}'. If the rows are pairs, "
                "put the header 'input' and 'target' at the top."
            )


def _without_header(path: str, top: Sequence[Row], rest: Iterable[Row], columns: Columns) -> Table:
    number, row = top[0]
    width, least = _width(row), 1 if columns.prompts else 2
    if width > 2 or len(row) < least:
        advice = "name the columns to read with --fields"
        raise UserError(
            f"{path}, line {number}: a table of pairs has 2 columns, and this has {width}. They "
            "are parted by tabs, or in a .csv by commas or semicolons. If it begins with a header, "
            f"{'call the column of prompts input' if columns.prompts else advice}."
        )
    if width < least:
        raise UserError(
            f"{path}, line {number}: '{row[0][:40]}' has no target, so it looks like a title. "
            "Delete it, or if it is a pair, put the header 'input' and 'target' above it."
        )
    if width == 2 and columns.reading.rules > 1:
        _check_not_numbered(path, top)
    names = ["column 1", "column 2"][:width]
    rows = _fitted(path, itertools.chain(top, rest), (number, row[:width]), width)
    return Table(names, Fields(*names[:least]), rows, first_data=row[:width])


def _with_header(
    path: str, top: Sequence[Row], place: int, rest: Iterable[Row], columns: Columns
) -> Table:
    number, header = top[place]
    width = _width(header)
    if place and not columns.are_named and _width(top[0][1]) == width <= 2:
        raise UserError(
            f"{path}, line {number}: this looks like a header, but line {top[0][0]} looks like "
            "data. Delete the rows above it, or if it is data too, put a header at the top."
        )
    names = [name.strip() if columns.are_named else name.strip().lower() for name in header]
    fields = columns.among(names)
    for name in fields.names if fields else ():
        if names.count(name) > 1:
            raise UserError(f"{path}, line {number}: two columns are named '{name}'. Rename one.")
    rows = _fitted(path, itertools.chain(top[place + 1 :], rest), top[place], width)
    return Table(names, None if columns.are_named else fields, rows, titles=place)


def as_table(path: str, every_row: Iterable[Row], columns: Columns) -> Table:
    """The header is the row that has the wanted names. Titles may stand above it."""
    rows = (row for row in every_row if is_filled(row[1]))
    top, size = [], 0
    for row in itertools.islice(rows, HEADER_ROWS):
        top.append(row)
        size += len(row[1]) + sum(map(len, row[1]))
        if size > SAMPLE_CHARACTERS:
            break
    if not top:
        return Table([], None, rows)
    place = columns.header_place([cells for _, cells in top])
    if place is None and not columns.are_named:
        return _without_header(path, top, rows, columns)
    return _with_header(path, top, place or 0, rows, columns)


def _note_no_header(path: str, first_row: list[str], notes: Notes) -> None:
    shown = [cell.strip()[:30] for cell in first_row]
    note = notes.warning if any(map(is_telling, shown)) else notes.info
    note(
        f"The first row of {path}, {tuple(shown)}, is read as data, not a header. If it is a "
        f"header, give --fields {','.join(shown)!r}."
    )


def _note_if_guessed(path: str, table: Table, columns: Columns, notes: Notes) -> None:
    """`text` beside one column of an unknown name may be documents, or a part of pairs."""
    names = list(filter(None, table.names))
    if columns.prompts or not table.fields or len(names) != 2 or "text" not in names:
        return
    if not pair_fields(names, columns.reading.rules) and not any(map(_is_about_a_row, names)):
        notes.warning(
            f"{path} is read as {'pairs' if table.fields.target else 'documents'}. For pairs, give "
            f"--fields {','.join(names)!r}, and for documents --fields text."
        )


def table_records(
    path: str, rows: Iterable[Row], columns: Columns, notes: Notes
) -> Iterator[Record]:
    """A record for each row of data."""
    empty = 0

    def counting_empty() -> Iterator[Row]:
        nonlocal empty
        for row in rows:
            if len(row[1]) > 1 and not is_filled(row[1]):
                empty += 1
            yield row

    table = as_table(path, counting_empty(), columns)
    if table.titles:
        notes.warning(f"Left out {table.titles} row(s) above the header of {path}.")
    if table.first_data:
        _note_no_header(path, table.first_data, notes)
    _note_if_guessed(path, table, columns, notes)
    for number, cells in table.rows:
        values = dict(zip(table.names, cells, strict=False))
        yield Record(f"{path}, line {number}", values, table.fields)
    if empty:
        notes.info(f"Left out {empty} empty row(s) of {path}.")
