"""The records of a Parquet or an Arrow file, which is read a part at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mtf_lib.data.records import Record
from mtf_lib.system import text_files
from mtf_lib.system.errors import UserError

_ROWS_AT_ONCE = 128
# Without a buffer, a whole column of a row group would be read, and that may be the whole file.
_BUFFER_BYTES = 2**20
_ARROW_FILE_MAGIC = b"ARROW1"


def _is_needed(column: str, names: Sequence[str] | None) -> bool:
    """Whether a column is one of `names`, or holds one of them. None stands for all."""
    if names is None:
        return True
    key = column.strip().lower()
    return any(name.lower() == key or name.lower().startswith(f"{key}.") for name in names)


def needed_columns(columns: Sequence[str], names: Sequence[str] | None) -> list[str]:
    """The columns that hold `names`. Others, which may be pictures or vectors, go unread.

    If none does, it gives all columns, so that the error can list what there is.
    """
    return [column for column in columns if _is_needed(column, names)] or list(columns)


def batch_records(name: str, columns: Sequence[str], batches: Iterable[Any]) -> Iterator[Record]:
    """A record for each row of Arrow's batches or tables. The `columns` that they lack are None.

    `name` is what messages call the data.
    """
    unread = dict.fromkeys(columns)
    numbers = itertools.count(1)
    for batch in batches:
        for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
            try:
                rows = batch.slice(start, _ROWS_AT_ONCE).to_pylist()
            except (ValueError, OverflowError) as error:  # Not UTF-8, or a date out of range.
                raise UserError(f"{name}, from row {next(numbers)} on: {error}.") from None
            for values in rows:
                yield Record(f"{name}, row {next(numbers)}", unread | values, nulls_are_empty=True)


def _open_parquet(file: Any, names: Sequence[str] | None) -> tuple[list[str], Iterable[Any]]:
    """The names of all a Parquet file's columns, and batches of the ones that hold `names`."""
    import pyarrow.parquet

    parquet_file = pyarrow.parquet.ParquetFile(
        file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
    )
    columns = parquet_file.schema_arrow.names
    needed = needed_columns(columns, names)
    batches = (
        batch
        for group in range(parquet_file.num_row_groups)
        for batch in parquet_file.iter_batches(_ROWS_AT_ONCE, [group], needed, use_threads=False)
    )
    return columns, batches


def _open_arrow(file: Any, names: Sequence[str] | None) -> tuple[list[str], Iterable[Any]]:
    """The names of all an Arrow file's columns, and batches of the ones that hold `names`.

    It reads both Arrow's format for files, or Feather, and that for streams, which `datasets`
    saves.
    """
    import pyarrow.ipc

    is_stream = file.read(len(_ARROW_FILE_MAGIC)) != _ARROW_FILE_MAGIC
    file.seek(0)
    if is_stream:
        reader = batches = pyarrow.ipc.open_stream(file)
    else:
        reader = pyarrow.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    needed = needed_columns(reader.schema.names, names)
    return reader.schema.names, (batch.select(needed) for batch in batches)


def columnar_records(path: str, names: Sequence[str] | None) -> Iterator[Record]:
    """A record for each row, with the values of the columns that hold `names`."""
    import pyarrow

    is_parquet = text_files.suffix(path) == ".parquet"
    with text_files.reading_bytes(path) as file:
        try:
            open_file = _open_parquet if is_parquet else _open_arrow
            columns, batches = open_file(file, names)
            yield from batch_records(path, columns, batches)
        except pyarrow.ArrowException as error:
            kind = "Parquet" if is_parquet else "Arrow"
            raise UserError(f"{path} is not {kind}, or is damaged: {error}") from error
