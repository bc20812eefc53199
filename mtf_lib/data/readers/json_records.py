"""The records of JSON Lines, or of one JSON array."""

import json
from collections.abc import Iterator
from typing import Any

from mtf_lib.data.records import Record
from mtf_lib.system import text_files
from mtf_lib.system.errors import UserError
from mtf_lib.system.text_files import TextFormat

MAX_JSON_DEPTH = 128
_ONE_A_LINE = " Write one object on each line."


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


def _is_json_array(path: str, form: TextFormat) -> bool:
    blocks = filter(None, map(str.lstrip, text_files.read_blocks(path, form=form)))
    return text_files.suffix(path) == ".json" and next(blocks, "").startswith("[")


def json_records(path: str, form: TextFormat) -> Iterator[Record]:
    if _is_json_array(path, form):
        text = text_files.read_text(
            path, text_files.MAX_LINE_CHARACTERS, _ONE_A_LINE, form.encoding
        )
        for number, values in enumerate(_json_value(path, 1, text), 1):
            yield _json_record(f"{path}, item {number}", values)
        return
    for number, line in text_files.read_lines(path, form):
        if line.strip():
            advice = _ONE_A_LINE + " Or, for one array, name the file .json." * (line[0] == "[")
            values = _json_value(path, number, line, advice)
            yield _json_record(f"{path}, line {number}", values, advice)
