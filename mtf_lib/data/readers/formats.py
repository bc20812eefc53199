"""Reading the examples of one file."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mtf_lib.data.examples import Document, Example, Pair, Record
from mtf_lib.data.readers.tables import table_records
from mtf_lib.system import text_files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

MAX_JSON_DEPTH = 128
_JSON_LINES = {".jsonl", ".ndjson", ".json"}
_TABLES = {".tsv", ".csv"}
_ONE_A_LINE = " Write one object on each line."


def holds_records(path: str) -> bool:
    return text_files.suffix(path) in _JSON_LINES | _TABLES


def _empty(path: str) -> UserError:
    return UserError(f"The data file {path} is empty: it holds no text.")


def _running_text(path: str) -> Document:
    blank = True
    for block in text_files.read_blocks(path):
        blank = blank and block.isspace()
        yield block
    if blank:
        raise _empty(path)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        nests = [x.values() if isinstance(x, dict) else x for x in level if type(x) in (dict, list)]
        if not nests:
            return False
        level = [x for nest in nests for x in nest]
    return True


def _json_value(path: str, line: int, text: str, advice: str = "") -> Any:
    """`text` begins on that line of the file."""
    try:
        value = json.loads(text)
        if text.count("[") + text.count("{") <= MAX_JSON_DEPTH or not _is_too_deep(value):
            return value
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {line + error.lineno - 1}: not JSON ({error.msg}, column "
            f"{error.colno}).{advice}"
        ) from None
    except RecursionError:
        pass
    except ValueError as error:
        raise UserError(f"{path}, line {line}: {error}.") from None
    raise UserError(
        f"{path}, line {line}: this JSON is nested too deeply. The limit is {MAX_JSON_DEPTH}."
    )


def _json_record(where: str, values: Any, advice: str = "") -> Record:
    if not isinstance(values, dict):
        raise UserError(f'{where}: expected an object such as {{"text": "..."}}.{advice}')
    return Record(where, values)


def _is_json_array(path: str) -> bool:
    blocks = filter(None, map(str.lstrip, text_files.read_blocks(path)))
    return text_files.suffix(path) == ".json" and next(blocks, "").startswith("[")


def _json_records(path: str) -> Iterator[Record]:
    if _is_json_array(path):
        text = text_files.read_text(path, text_files.MAX_LINE_CHARACTERS, _ONE_A_LINE)
        for number, values in enumerate(_json_value(path, 1, text), 1):
            yield _json_record(f"{path}, item {number}", values)
        return
    for number, line in text_files.read_lines(path):
        if line.strip():
            advice = _ONE_A_LINE + " Or, for one array, name the file .json." * (line[0] == "[")
            values = _json_value(path, number, line, advice)
            yield _json_record(f"{path}, line {number}", values, advice)


def records_in(path: str, fields: Sequence[str] = (), prompts: bool = False) -> Iterator[Record]:
    """Running text gives one for each line, with the field `text`."""
    suffix = text_files.suffix(path)
    if suffix in _TABLES:
        return table_records(path, suffix == ".tsv", fields, prompts)
    if suffix in _JSON_LINES:
        return _json_records(path)
    lines = text_files.read_lines(path)
    return (Record(f"{path}, line {n}", {"text": line}) for n, line in lines if line.strip())


def prompts_in(path: str, fields: Sequence[str] = (), report: bool = True) -> Iterator[str]:
    """Each line, or the input of each record. Blank ones are left out."""
    texts = (line for _, line in text_files.read_lines(path))
    if holds_records(path):
        texts = (record.prompt(fields) for record in records_in(path, fields, prompts=True))
    blank = count = 0
    for text in texts:
        count += 1
        if text.strip():
            yield text
        else:
            blank += 1
    if blank == count:
        raise UserError(f"{path} is empty: it holds no prompt.")
    if blank and report:
        log.warning("Left out %d blank line(s) of %s.", blank, path)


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
