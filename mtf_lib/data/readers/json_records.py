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
    """Whether lists and objects are nested more than `MAX_JSON_DEPTH` deep in a parsed value."""
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [item for item in level if type(item) in (dict, list)]
        if not containers:
            return False
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    return True


def _parse_json(path: str, line: int, text: str, advice: str = "") -> Any:
    """Parses `text`, which begins at `line` of the file. `advice` ends a syntax error's message."""
    try:
        value = json.loads(text)
        # Counting brackets is much cheaper than walking the value.
        may_be_too_deep = text.count("[") + text.count("{") > MAX_JSON_DEPTH
        if not (may_be_too_deep and _is_too_deep(value)):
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
    """A record of a parsed value, which must be a JSON object."""
    if not isinstance(values, dict):
        raise UserError(f'{where}: expected an object such as {{"text": "..."}}.{advice}')
    return Record(where, values)


def _is_json_array(path: str, text_format: TextFormat) -> bool:
    """Whether the file is a `.json` that starts with a bracket."""
    blocks = filter(None, map(str.lstrip, text_files.read_blocks(path, form=text_format)))
    return text_files.suffix(path) == ".json" and next(blocks, "").startswith("[")


def json_records(path: str, text_format: TextFormat) -> Iterator[Record]:
    """A record for each item of a file that is one array, and otherwise for each line."""
    if _is_json_array(path, text_format):
        text = text_files.read_text(
            path, text_files.MAX_LINE_CHARACTERS, _ONE_A_LINE, text_format.encoding
        )
        for number, values in enumerate(_parse_json(path, 1, text), 1):
            yield _json_record(f"{path}, item {number}", values)
        return
    for number, line in text_files.read_lines(path, text_format):
        if line.strip():
            advice = _ONE_A_LINE
            if line.startswith("["):
                advice += " Or, for one array, name the file .json."
            values = _parse_json(path, number, line, advice)
            yield _json_record(f"{path}, line {number}", values, advice)
