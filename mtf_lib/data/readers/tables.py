"""From the rows of a table to records: finding its header, and checking its columns."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from mtf_lib.data.chat.messages import is_written_messages
from mtf_lib.data.fields import (
    MESSAGES_NAMES,
    Fields,
    find_name,
    is_example_field,
    messages_field,
    named_among,
    pair_fields,
    prompt_fields,
)
from mtf_lib.data.reading import Notes, Reading
from mtf_lib.data.records import Record
from mtf_lib.system.errors import UserError

# The header is looked for among this many rows, or this much text, at the top.
HEADER_ROWS = 20
SAMPLE_CHARACTERS = 2**18
_MAX_COLUMNS = 2**16
# What people and pandas call a column that numbers the rows.
_INDEX_NAME = re.compile(r"(\w+[_ ])?(id|idx|index)|#|unnamed: 0", re.IGNORECASE)
_ORIGIN_NAME = re.compile(r"url|source|path|file(name)?|meta(data)?|date|timestamp", re.IGNORECASE)

# The number of a row's first line in the file, and its cells.
Row = tuple[int, list[str]]


def is_filled(cells: Sequence[str]) -> bool:
    """Whether a row holds anything but white space."""
    return bool("".join(cells).strip())


def _is_metadata(name: str) -> bool:
    """Whether a column of this name numbers the rows, or says where they came from."""
    return bool(_INDEX_NAME.fullmatch(name) or _ORIGIN_NAME.fullmatch(name))


def _filled_width(cells: Sequence[str]) -> int:
    """The number of cells, without the empty ones that a spreadsheet leaves on the right."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


@dataclass(frozen=True)
class Columns:
    """Which columns of a table are wanted: those of examples or, with `prompts`, of prompts.

    Attributes:
        has_messages: Some cell holds a conversation. Otherwise a name for one is an ordinary word.
    """

    reading: Reading
    prompts: bool = False
    has_messages: bool = False

    @property
    def are_named(self) -> bool:
        """Whether the user chose the columns with `--fields`, so that a table must have a header.

        It is false when reading prompts, which fall back on a guess.
        """
        return bool(self.reading.fields) and not self.prompts

    def check_headerless(self, where: str) -> None:
        """Lets a reader of other tables than those of pairs explain a missing header itself."""

    def _known_fields(self, names: Sequence[str]) -> Fields | None:
        """The wanted columns among `names`: those that the user named, or those of known names."""
        if len(names) > _MAX_COLUMNS:  # Comparing millions of cells with every name would be slow.
            return None
        if not (self.has_messages or self.reading.fields):
            names = [name for name in names if name.lower() not in MESSAGES_NAMES]
        if self.prompts:
            return prompt_fields(names, self.reading.fields, self.reading.rules)
        if self.are_named:
            return named_among(names, self.reading.fields)
        fields = pair_fields(names, self.reading.rules)
        return fields or (None if find_name(names, ["text"]) else messages_field(names))

    def _fields_with_text(self, names: Sequence[str]) -> Fields | None:
        """The columns to read if one is called `text`, which makes the rows documents.

        If it is the first of two, and the second is no metadata, they are taken for pairs.
        """
        if self.prompts or self.are_named or self.reading.rules == 1 or len(names) > _MAX_COLUMNS:
            return None
        text = find_name(names, ["text"])
        if text is None:
            return None
        first, *others = filter(None, names)
        has_target = first == text and len(others) == 1 and not _is_metadata(others[0])
        return Fields(text, others[0] if has_target else None)

    def choose_fields(self, names: Sequence[str]) -> Fields | None:
        """The columns to read, given the names in a header. None if it has no such names."""
        return self._known_fields(names) or self._fields_with_text(names)

    def header_index(self, rows: Sequence[Sequence[str]]) -> int | None:
        """The index of the header among a table's first rows, or None if there is none."""
        rows = [[cell.strip() for cell in cells] for cells in rows[:HEADER_ROWS]]
        for index, cells in enumerate(rows):
            if self._known_fields(cells):
                return index
        for index, cells in enumerate(rows):
            # Below a row as wide as itself, the word 'text' is data.
            if self._fields_with_text(cells) and all(
                _filled_width(above) < _filled_width(cells) for above in rows[:index]
            ):
                return index
        return None


@dataclass(frozen=True)
class Table:
    """The rows of data, and what their columns are called.

    Attributes:
        fields: The columns to read. None if the user has named them.
        num_title_rows: How many rows stand above the header.
        headerless_first_row: The cells of the first row, if there is no header.
    """

    names: list[str]
    fields: Fields | None
    rows: Iterator[Row]
    num_title_rows: int = 0
    headerless_first_row: list[str] | None = None


def _check_widths(path: str, rows: Iterable[Row], first: Row, width: int) -> Iterator[Row]:
    """Passes `rows` on, and refuses one whose columns do not line up with the `first` row's.

    A row needs as many cells as the first, or else `width` cells and only empty ones after them.
    """
    first_number, first_cells = first
    for number, row in rows:
        if len(row) != len(first_cells) and not _filled_width(row) <= width <= len(row):
            raise UserError(
                f"{path}, line {number}: {len(row)} column(s), where line {first_number} has "
                f"{len(first_cells)}. A field that holds the separator or a line break needs "
                "quotes."
            )
        yield number, row


def _has_digit(cell: str) -> bool:
    return any(map(str.isdecimal, cell))


def _check_not_numbered(path: str, top: Sequence[Row]) -> None:
    """Refuses an unknown header over two columns, of which one only numbers the rows."""
    (number, header), *below = top
    for index, other in (0, 1), (1, 0):
        name = header[index].strip()
        other_name = header[other].strip()
        column = [cells[index] for _, cells in below if len(cells) > index]
        is_numbered = bool(column) and all(map(_has_digit, column))
        if is_numbered and (not name or _INDEX_NAME.fullmatch(name)):
            raise UserError(
                f"{path}, line {number}: this looks like a header, whose column '{name}' numbers "
                f"the rows. For documents, give --fields '{other_name[:40]}'. If the rows are "
                "pairs, put the header 'input' and 'target' at the top."
            )


def _table_without_header(
    path: str, top: Sequence[Row], rest: Iterable[Row], columns: Columns
) -> Table:
    """A table of two unnamed columns, or for prompts one. `top` are its first rows."""
    number, row = top[0]
    width = _filled_width(row)
    min_width = 1 if columns.prompts else 2
    if width > 2 or len(row) < min_width:
        columns.check_headerless(f"{path}, line {number}")
        if columns.prompts:
            advice = "call the column of prompts input"
        else:
            advice = "name the columns to read with --fields"
        raise UserError(
            f"{path}, line {number}: a table of pairs has 2 columns, and this has {width}. They "
            "are parted by tabs, or in a .csv by commas or semicolons. If it begins with a header, "
            f"{advice}."
        )
    if width < min_width:
        raise UserError(
            f"{path}, line {number}: '{row[0][:40]}' has no target, so it looks like a title. "
            "Delete it, or if it is a pair, put the header 'input' and 'target' above it."
        )
    if width == 2 and columns.reading.rules > 1:
        _check_not_numbered(path, top)
    names = ["column 1", "column 2"][:width]
    fields = Fields("column 1") if columns.prompts else Fields("column 1", "column 2")
    rows = _check_widths(path, itertools.chain(top, rest), (number, row[:width]), width)
    return Table(names, fields, rows, headerless_first_row=row[:width])


def _table_with_header(
    path: str, top: Sequence[Row], header_index: int, rest: Iterable[Row], columns: Columns
) -> Table:
    """A table whose header is `top[header_index]`, where `top` are its first rows."""
    number, header = top[header_index]
    first_number, first_cells = top[0]
    width = _filled_width(header)
    if header_index > 0 and not columns.are_named and _filled_width(first_cells) == width <= 2:
        raise UserError(
            f"{path}, line {number}: this looks like a header, but line {first_number} looks like "
            "data. Delete the rows above it, or if it is data too, put a header at the top."
        )
    names = [name.strip() if columns.are_named else name.strip().lower() for name in header]
    fields = columns.choose_fields(names)
    names_to_read = fields.names if fields else []
    for name in names_to_read:
        if names.count(name) > 1:
            raise UserError(f"{path}, line {number}: two columns are named '{name}'. Rename one.")
    rows = _check_widths(
        path, itertools.chain(top[header_index + 1 :], rest), top[header_index], width
    )
    return Table(names, None if columns.are_named else fields, rows, num_title_rows=header_index)


def as_table(path: str, every_row: Iterable[Row], columns: Columns) -> Table:
    """Finds the header, which has the wanted names and may follow titles. Drops empty rows.

    It gives the column names and the rows of data. `columns` says which columns are wanted, and a
    row is its line number and its cells.
    """
    rows = ((number, cells) for number, cells in every_row if is_filled(cells))
    top = []
    size = 0
    for number, cells in itertools.islice(rows, HEADER_ROWS):
        top.append((number, cells))
        size += len(cells) + sum(map(len, cells))
        if size > SAMPLE_CHARACTERS:
            break
    if not top:
        return Table([], None, rows)
    has_messages = any(is_written_messages(cell) for _, cells in top for cell in cells)
    has_messages |= len(top) == 1 and messages_field(top[0][1]) is not None  # Only a header.
    columns = replace(columns, has_messages=has_messages and columns.reading.rules > 1)
    header_index = columns.header_index([cells for _, cells in top])
    if header_index is None and not columns.are_named:
        return _table_without_header(path, top, rows, columns)
    return _table_with_header(path, top, header_index or 0, rows, columns)


def _note_no_header(path: str, first_row: list[str], notes: Notes) -> None:
    """Says that the first row is read as data, as a warning if it has a column's usual name."""
    shown = [cell.strip()[:30] for cell in first_row]
    note = notes.warning if any(map(is_example_field, shown)) else notes.info
    note(
        f"The first row of {path}, {tuple(shown)}, is read as data, not a header. If it is a "
        f"header, give --fields {','.join(shown)!r}."
    )


def _note_if_guessed(path: str, table: Table, columns: Columns, notes: Notes) -> None:
    """Warns of `text` beside one column of an unknown name, which may be documents or pairs."""
    names = list(filter(None, table.names))
    if columns.prompts or not table.fields or len(names) != 2 or "text" not in names:
        return
    if not pair_fields(names, columns.reading.rules) and not any(map(_is_metadata, names)):
        notes.warning(
            f"{path} is read as {'pairs' if table.fields.target else 'documents'}. For pairs, give "
            f"--fields {','.join(names)!r}, and for documents --fields text."
        )


def table_records(
    path: str, rows: Iterable[Row], columns: Columns, notes: Notes
) -> Iterator[Record]:
    """Yields each data row of a table as a record: its cells by their column names.

    `rows` are line numbers with their cells. `columns` says which columns are wanted, by which the
    header is recognized. `notes` logs what was skipped or guessed.
    """
    num_empty = 0

    def counting_empty() -> Iterator[Row]:
        """Passes the rows on, and counts those that have several cells but no content."""
        nonlocal num_empty
        for number, cells in rows:
            if len(cells) > 1 and not is_filled(cells):
                num_empty += 1
            yield number, cells

    table = as_table(path, counting_empty(), columns)
    if table.num_title_rows:
        notes.warning(f"Left out {table.num_title_rows} row(s) above the header of {path}.")
    if table.headerless_first_row:
        _note_no_header(path, table.headerless_first_row, notes)
    _note_if_guessed(path, table, columns, notes)
    for number, cells in table.rows:
        values = dict(zip(table.names, cells, strict=False))
        yield Record(f"{path}, line {number}", values, table.fields, is_table_row=True)
    if num_empty:
        notes.info(f"Left out {num_empty} empty row(s) of {path}.")
