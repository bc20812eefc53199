"""Tables whose rows each name a file, such as a recording beside its transcript."""

import io
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO

from mtf_lib.data.fields import Fields, find_name
from mtf_lib.data.readers import formats, hf_datasets
from mtf_lib.data.readers.listing import absolute_glob, paths_of
from mtf_lib.data.readers.sources import PREFIXES
from mtf_lib.data.readers.tables import HEADER_ROWS, Columns
from mtf_lib.data.reading import Notes, Reading
from mtf_lib.data.records import Record
from mtf_lib.system import files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log
from mtf_lib.system.spool import Spool

# For each wanted column, the names that it may have. The first column is the file's.
Wanted = Sequence[Sequence[str]]
# Hugging Face's folders of media describe their files in a table of this name.
_METADATA = "metadata."


@dataclass(frozen=True)
class MediaFile:
    """A file that messages call `name`. If a table holds it, `content` reads its bytes."""

    name: str
    content: Callable[[], bytes] | None = None

    def open(self) -> IO[bytes]:
        """Its bytes."""
        return files.opened(self.name) if self.content is None else io.BytesIO(self.content())


@dataclass(frozen=True)
class _MediaColumns(Columns):
    """A header is the row that has all the `wanted` columns."""

    wanted: Wanted = ()

    def choose_fields(self, names: Sequence[str]) -> Fields | None:
        found = [find_name(names, choices) for choices in self.wanted]
        return None if None in found else Fields(*map(str, found))

    def check_headerless(self, where: str) -> None:
        usual = [choices[0] for choices in self.wanted]
        raise UserError(f"{where}: expected a header with the columns {usual}, or see --fields.")

    def header_index(self, rows: Sequence[Sequence[str]]) -> int | None:
        headers = (n for n, cells in enumerate(rows[:HEADER_ROWS]) if self.choose_fields(cells))
        return next(headers, None)


def _named_file(record: Record, column: str, folder: str, spool: Spool) -> MediaFile:
    """The file in a column. A path counts from the table's `folder`, and bytes go to `spool`."""
    value = record.values[column]
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return MediaFile(record.where, spool.keep(value))
    if not (isinstance(value, str) and value.strip()):
        raise UserError(f"{record.where}: '{column}' must name a file, not {str(value)[:40]!r}.")
    written = value.strip()
    # Windows parts folders by backslashes, and Common Voice keeps its files in `clips`.
    tried = [written, written.replace("\\", "/"), f"clips/{written}"]
    paths = [x if files.is_remote(x) else posixpath.join(folder, x) for x in tried]
    path = next(filter(files.exists, paths), None)
    if path is None:
        raise UserError(f"{record.where}: {paths[0]} does not exist.")
    return MediaFile(path)


def _tables_of(pattern: str, notes: Notes) -> list[str]:
    """The tables that a pattern names. Of a folder, the files that they refer to are left out."""
    paths = paths_of(pattern, notes)
    tables = list(filter(formats.holds_records, paths))
    if files.is_folder(absolute_glob(pattern)):
        described = [x for x in tables if posixpath.basename(x).lower().startswith(_METADATA)]
        if described and (others := sorted(set(tables) - set(described))):
            log.warning(
                "Left out %d table(s) beside the metadata, such as %s.", len(others), others[0]
            )
        tables = described or tables
    return tables


def media_records(
    pattern: str, wanted: Wanted, reading: Reading, notes: Notes
) -> Iterator[tuple[MediaFile, Record, list[str]]]:
    """For each row of a pattern's tables: its file, its record, and the other columns' names."""
    if pattern.startswith(PREFIXES):
        advice = " Save it as Parquet first." if pattern.startswith(hf_datasets.PREFIX) else ""
        raise UserError(f"This model reads a table that names files, unlike {pattern}.{advice}")
    wanted = [*([name] for name in reading.fields), *wanted[len(reading.fields) :]][: len(wanted)]
    usual = [choices[0] for choices in wanted]
    columns = _MediaColumns(replace(reading, fields=()), prompts=True, wanted=wanted)
    tables = _tables_of(pattern, notes)
    if not tables:
        raise UserError(f"{pattern} holds no table, such as a .csv with the columns {usual}.")
    spool = Spool()
    for table in tables:
        for record in formats.records_in(table, columns, notes):
            fields = columns.choose_fields(list(record.values))
            if fields is None:
                raise UserError(
                    f"{record.where}: expected the columns {usual}, but there are "
                    f"{list(record.values)[:20]}. Give the table a header, or see --fields."
                )
            file = _named_file(record, fields.text, posixpath.dirname(table), spool)
            yield file, record, [name for name in (fields.target, fields.detail) if name]
