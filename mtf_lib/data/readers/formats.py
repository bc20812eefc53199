"""Reading the examples of one file."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath

from mtf_lib.data.examples import Document, Example, Pair, Record
from mtf_lib.data.readers.tables import table_records
from mtf_lib.system import text_files
from mtf_lib.system.errors import UserError

_JSON_LINES = {".jsonl", ".ndjson", ".json"}
_TABLES = {".tsv", ".csv"}


def _suffix(path: str) -> str:
    return PurePosixPath(path.lower().removesuffix(".gz")).suffix


def holds_records(path: str) -> bool:
    return _suffix(path) in _JSON_LINES | _TABLES


def _empty(path: str) -> UserError:
    return UserError(f"The data file {path} is empty: it holds no text.")


def _running_text(path: str) -> Document:
    blank = True
    for block in text_files.read_blocks(path):
        blank = blank and block.isspace()
        yield block
    if blank:
        raise _empty(path)


def _json_record(where: str, line: str) -> Record:
    try:
        values = json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{where}: not JSON ({error.msg}, column {error.colno}). Write one object on each line."
        ) from None
    except RecursionError:
        raise UserError(f"{where}: this JSON is nested too deeply.") from None
    except ValueError as error:
        raise UserError(f"{where}: {error}.") from None
    if not isinstance(values, dict):
        raise UserError(f'{where}: expected an object such as {{"text": "..."}}.')
    return Record(where, values)


def records_in(path: str, fields: Sequence[str] = ()) -> Iterator[Record]:
    """Running text gives one for each line, with the field `text`."""
    suffix = _suffix(path)
    if suffix in _TABLES:
        yield from table_records(path, suffix == ".tsv", fields)
        return
    for number, line in text_files.read_lines(path):
        if line.strip():
            where = f"{path}, line {number}"
            yield (
                _json_record(where, line)
                if suffix in _JSON_LINES
                else Record(where, {"text": line})
            )


def _examples(path: str, fields: Sequence[str]) -> Iterator[Example]:
    blank = True
    for record in records_in(path, fields):
        example = record.example(fields)
        blank = blank and not isinstance(example, Pair) and not "".join(example).strip()
        yield example
    if blank:
        raise _empty(path)


def examples_in(path: str, fields: Sequence[str] = ()) -> Iterable[Example]:
    """One for each record of a table or of JSON Lines. Any other file is one document."""
    return _examples(path, fields) if holds_records(path) else [_running_text(path)]
