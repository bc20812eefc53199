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
    """Others may be pictures or vectors. If none has the names, all help to tell the user so."""
    return [column for column in columns if _is_needed(column, names)] or list(columns)


def batch_records(name: str, columns: Sequence[str], batches: Iterable[Any]) -> Iterator[Record]:
    """The rows of Arrow's batches or tables. The `columns` that those lack are None."""
    unread, numbers = dict.fromkeys(columns), itertools.count(1)
    for batch in batches:
        for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
            try:
                rows = batch.slice(start, _ROWS_AT_ONCE).to_pylist()
            except (ValueError, OverflowError) as error:  # Not UTF-8, or a date out of range.
                raise UserError(f"{name}, from row {next(numbers)} on: {error}.") from None
            for values in rows:
                yield Record(f"{name}, row {next(numbers)}", unread | values, nulls_are_empty=True)


def _parquet(file: Any, names: Sequence[str] | None) -> tuple[list[str], Iterable[Any]]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(
        file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
    )
    columns = table.schema_arrow.names
    needed = needed_columns(columns, names)
    batches = (
        batch
        for group in range(table.num_row_groups)
        for batch in table.iter_batches(_ROWS_AT_ONCE, [group], needed, use_threads=False)
    )
    return columns, batches


def _arrow(file: Any, names: Sequence[str] | None) -> tuple[list[str], Iterable[Any]]:
    """Feather is Arrow's format for files, and `datasets` saves its format for streams."""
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
            columns, batches = (_parquet if is_parquet else _arrow)(file, names)
            yield from batch_records(path, columns, batches)
        except pyarrow.ArrowException as error:
            kind = "Parquet" if is_parquet else "Arrow"
            raise UserError(f"{path} is not {kind}, or is damaged: {error}") from error
