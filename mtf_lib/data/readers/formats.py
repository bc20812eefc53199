"""Reading one file, by the format that its name ends with."""

from collections.abc import Iterator, Sequence

from mtf_lib.data.chat.messages import Conversation
from mtf_lib.data.field_counts import FieldCounts
from mtf_lib.data.fields import KNOWN_NAMES, TEMPLATE_VARIABLES, TOOLS, Fields, messages_field
from mtf_lib.data.readers.columnar import columnar_records
from mtf_lib.data.readers.delimited import csv_rows, tsv_rows
from mtf_lib.data.readers.json_records import json_records
from mtf_lib.data.readers.spreadsheets import workbook_rows
from mtf_lib.data.readers.tables import Columns, table_records
from mtf_lib.data.readers.token_records import holds_token_records, token_records
from mtf_lib.data.reading import Notes, Reading
from mtf_lib.data.records import Document, Record, input_text
from mtf_lib.system import text_files
from mtf_lib.system.errors import UserError

_JSON = {".jsonl", ".ndjson", ".json"}
_COLUMNAR = {".parquet", ".arrow", ".feather"}
_WORKBOOKS = {".xlsx", ".xlsm"}


def holds_records(path: str) -> bool:
    """Whether a file's name marks it as a table, JSON or a TFRecord. Any other is running text."""
    known = {".csv", ".tsv", *_JSON, *_COLUMNAR, *_WORKBOOKS}
    return text_files.suffix(path) in known or holds_token_records(path)


def empty_file(path: str) -> UserError:
    """The error for a data file with no text."""
    return UserError(f"The data file {path} is empty: it holds no text.")


def running_text(path: str, reading: Reading) -> Document:
    """A text file as one document, in blocks. Raises at the end if all were blank."""
    is_blank = True
    for block in text_files.read_blocks(path, form=reading.text_format):
        is_blank = is_blank and block.isspace()
        yield block
    if is_blank:
        raise empty_file(path)


def wanted_names(reading: Reading) -> Sequence[str]:
    """The fields worth loading: those that the user named, or else all that a guess could pick."""
    joined = [part for name in reading.fields for part in name.split("+", 1)]
    return [*(reading.fields or KNOWN_NAMES), *joined, TOOLS, TEMPLATE_VARIABLES]


def records_in(
    path: str, columns: Columns, notes: Notes, names: Sequence[str] | None = None
) -> Iterator[Record]:
    """A file's records. Running text gives one for each line, with the field `text`.

    With `names`, other fields may be left as None, where that saves reading them. `columns` holds
    the reading settings, and says which columns of a table are wanted. `notes` logs each message
    for the user once.
    """
    suffix = text_files.suffix(path)
    text_format = columns.reading.text_format
    if suffix == ".csv":
        return table_records(path, csv_rows(path, columns, notes), columns, notes)
    if suffix == ".tsv":
        return table_records(path, tsv_rows(path, columns, notes), columns, notes)
    if suffix in _WORKBOOKS:
        return table_records(path, workbook_rows(path, columns, notes), columns, notes)
    if suffix in _COLUMNAR:
        return columnar_records(path, names)
    if suffix in _JSON:
        return json_records(path, text_format)
    if holds_token_records(path):
        return token_records(path, columns.reading.ids)
    lines = text_files.read_lines(path, text_format)
    return (
        Record(f"{path}, line {number}", {"text": line}) for number, line in lines if line.strip()
    )


def _prompts_of_records(path: str, reading: Reading, notes: Notes) -> Iterator[str]:
    """The prompt in each record of a file. After the last, it notes which fields were read."""
    counts = FieldCounts(path, "prompt", bool(reading.fields))
    names = [*reading.fields, *KNOWN_NAMES]
    for record in records_in(path, Columns(reading, prompts=True), notes, names):
        fields = record.prompt_fields(reading.fields)
        if record.holds_messages(Fields(fields.text)):
            raise UserError(f"{record.where} holds a conversation. To answer it, give --chat.")
        texts = record.texts(fields)
        counts.add(record, fields, texts)
        yield input_text(fields, texts)
    counts.report(notes)


def prompts_in(
    path: str, reading: Reading = Reading(), notes: Notes | None = None
) -> Iterator[str]:
    """The prompts in a file: each line, or the input of each record. Blank ones are left out."""
    notes = notes or Notes()
    if holds_records(path):
        texts = _prompts_of_records(path, reading, notes)
    else:
        texts = (line for _, line in text_files.read_lines(path, reading.text_format))
    count = 0
    num_blank = 0
    for text in texts:
        count += 1
        if text.strip():
            yield text
        else:
            num_blank += 1
    if num_blank == count:
        raise UserError(f"{path} is empty: it holds no prompt.")
    if num_blank:
        notes.warning(f"Left out {num_blank} blank line(s) of {path}.")


def conversations_in(path: str, reading: Reading = Reading()) -> Iterator[Conversation]:
    """The conversations in a file that await a reply. A plain prompt is one message of the user's.

    If a conversation ends with a reply already, that is left out.
    """
    count = 0
    for record in records_in(path, Columns(reading, prompts=True), Notes()):
        fields = record.prompt_fields(reading.fields)
        whole = None if reading.fields else messages_field(list(record.values))
        prompt = whole or Fields(fields.text, detail=fields.detail)
        yield record.conversation(prompt).before_last_reply()
        count += 1
    if not count:
        raise UserError(f"{path} is empty: it holds no prompt.")
