"""Reading the documents of one file."""

import json
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from mtf_lib.core import files
from mtf_lib.core.errors import UserError

# A document's text in blocks, since one may be larger than memory.
Document = Iterable[str]

_JSON_LINES = {".jsonl", ".ndjson", ".json"}
_PAIRS = {".tsv", ".csv"}


def _empty(path: str) -> UserError:
    return UserError(f"The data file {path} is empty: it holds no text.")


def _running_text(path: str) -> Document:
    blank = True
    for block in files.read_blocks(path):
        blank = blank and block.isspace()
        yield block
    if blank:
        raise _empty(path)


def _text_field(line: str) -> str:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not JSON ({error.msg}, column {error.colno}). Write one object on each line"
        ) from None
    except RecursionError:
        raise ValueError("this JSON is nested too deeply") from None
    if not isinstance(record, dict):
        raise ValueError('expected an object such as {"text": "..."}')
    keys = ["text"] if "text" in record else [key for key in record if key.lower() == "text"]
    if len(keys) != 1:
        raise ValueError(f"expected one field 'text', but the fields are {list(record)[:20]}")
    text = record[keys[0]]
    if not isinstance(text, str):
        raise ValueError(f"'text' must be a string, not {json.dumps(text)[:40]}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("'text' holds half of a surrogate pair") from None
    return text


def _json_lines(path: str) -> Iterator[Document]:
    blank = True
    for number, line in files.read_lines(path):
        if line.strip():
            try:
                text = _text_field(line)
            except ValueError as error:
                raise UserError(f"{path}, line {number}: {error}.") from None
            blank = blank and not text.strip()
            yield [text]
    if blank:
        raise _empty(path)


def documents_in(path: str) -> Iterable[Document]:
    """One document for each line of JSON Lines. Any other file is one, of running text."""
    suffix = PurePosixPath(path.lower().removesuffix(".gz")).suffix
    if suffix in _PAIRS:
        raise UserError(
            f"{path} is a table of pairs, and a language model reads documents: running text, "
            "or JSON Lines with a field 'text'."
        )
    return _json_lines(path) if suffix in _JSON_LINES else [_running_text(path)]
