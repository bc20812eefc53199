"""The rows of an Excel workbook."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from mtf_lib.data.readers.tables import HEADER_ROWS, Columns, Row, is_filled
from mtf_lib.data.reading import Notes
from mtf_lib.system import text_files
from mtf_lib.system.errors import UserError, suggest

# A workbook is held in memory.
MAX_UNPACKED_BYTES = 2**30
MAX_CELLS = 2**26
# Excel keeps this many digits of a number.
_DIGITS = 15
_TOO_LARGE = "Save it as CSV, which has no such limit."
# Programs other than a spreadsheet save a formula without its value.
_BARE_FORMULA = re.compile(rb'<c (?![^>]*t="str")[^>]*><f>[^<]*</f>(<v ?/>|<v></v>)?</c>')


def _as_text(value: Any) -> str:
    """A cell's value as text, without its format, such as a currency's. An error is empty."""
    from openpyxl.cell.cell import ERROR_CODES
    from openpyxl.utils.escape import unescape

    if isinstance(value, str):
        return "" if value in ERROR_CODES else unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.{_DIGITS}g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else str(value)


def _filled_rows(path: str, sheet: Any) -> dict[int, list[str]]:
    """A sheet's rows by their numbers, without empty ones, each up to its last filled cell."""
    sheet.reset_dimensions()  # Some programs write wrong ones.
    rows = {}
    cells_read = 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells_read += len(values) + 1
        if cells_read > MAX_CELLS:
            raise UserError(f"{path} has more than the limit of {MAX_CELLS:,} cells. {_TOO_LARGE}")
        cells = list(map(_as_text, values))
        while cells and not cells[-1]:
            cells.pop()
        if is_filled(cells):
            rows[number] = cells
    return rows


def _read_sheets(path: str, wanted: str | None, notes: Notes) -> dict[str, dict[int, list[str]]]:
    """The filled rows of each sheet, by its title. Empty sheets are left out.

    It reads the sheet that is `wanted`, or else each visible one.
    """
    import openpyxl

    with text_files.reading_bytes(path) as file:
        content = io.BytesIO(file.read(MAX_UNPACKED_BYTES))
    try:
        with zipfile.ZipFile(content) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise UserError(
                    f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES:,} bytes. "
                    f"{_TOO_LARGE}"
                )
            parts = (name for name in archive.namelist() if name.startswith("xl/worksheets/"))
            if any(_BARE_FORMULA.search(archive.read(name)) for name in parts):
                notes.warning(
                    f"{path} has formulas with no saved value, which are read as empty. Open it "
                    "in a spreadsheet program, and save it."
                )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about styles, and the like.
            book = openpyxl.load_workbook(content, read_only=True, data_only=True)
            names = [sheet.title for sheet in book.worksheets]
            if wanted is None:
                chosen = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            elif wanted in names:
                chosen = [book[wanted]]
            else:
                raise UserError(
                    f"{path} has no sheet '{wanted}'.{suggest(wanted, names)} It has {names}."
                )
            sheets = {sheet.title: _filled_rows(path, sheet) for sheet in chosen}
            return {title: rows for title, rows in sheets.items() if rows}
    except (UserError, MemoryError):
        raise
    except Exception as error:  # A faulty workbook raises anything, from zip, XML or openpyxl.
        raise UserError(
            f"{path} is not an .xlsx workbook, is damaged, or has a password: {error}."
        ) from error


def _first_filled_column(cells: list[str]) -> int:
    return next(index for index, cell in enumerate(cells) if cell)


def workbook_rows(path: str, columns: Columns, notes: Notes) -> Iterator[Row]:
    """The rows of the first sheet with a header that we know, or else of the first sheet.

    All are equally wide, and the empty columns on the left are dropped. Each row is its number and
    its cells. `columns` holds any sheet that the user chose, and the wanted columns, by which a
    header is recognized.
    """
    sheets = _read_sheets(path, columns.reading.sheet, notes)
    if not sheets:
        return

    def has_header(name: str) -> bool:
        return columns.header_index(list(sheets[name].values())[:HEADER_ROWS]) is not None

    name = max(sheets, key=has_header)
    others = [other for other in sheets if other != name]
    if others:
        notes.warning(
            f"Read the sheet '{name}' of {path}, and left {others}. To choose one, give --sheet."
        )
    rows = sheets[name]
    width = max(map(len, rows.values()))
    if width * max(rows) > MAX_CELLS:
        raise UserError(f"{path} has more than the limit of {MAX_CELLS:,} cells. {_TOO_LARGE}")
    margin = min(map(_first_filled_column, rows.values()))
    for number in range(min(rows), max(rows) + 1):
        cells = rows.get(number, [])
        yield number, (cells + [""] * (width - len(cells)))[margin:]
