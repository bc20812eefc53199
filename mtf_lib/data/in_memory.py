"""Data that a Python program hands over: a dict of arrays or lists, or a `tf.data.Dataset`."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from mtf_lib.compat.tensorflow import tf
from mtf_lib.data.chat.messages import is_messages
from mtf_lib.data.field_counts import counted_examples
from mtf_lib.data.fields import TEMPLATE_VARIABLES, TOOLS, guess_fields, named_among
from mtf_lib.data.readers.sources import Source, example_bytes
from mtf_lib.data.readers.whole_records import RecordSource
from mtf_lib.data.reading import Notes, Reading
from mtf_lib.data.records import RawExample, Record
from mtf_lib.data.vocabulary.kinds import IdVocabulary, Vocabulary
from mtf_lib.system.errors import UserError

_PAIR = ("inputs", "targets")


def name_in_messages(training: bool) -> str:
    """What a message calls data that has no file name."""
    return "the training data" if training else "the data"


def as_text(value: Any, vocabulary: Vocabulary, where: str) -> str:
    """The text of a value that is a string, bytes, or under an `IdVocabulary` a row of ids.

    `where` names the value in error messages.
    """
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise UserError(f"{where} is not UTF-8.") from None
    if isinstance(value, str):
        return value
    ids = np.asarray(value)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise UserError(f"{where} must be a string, or a row of token ids.")
    if not isinstance(vocabulary, IdVocabulary):
        raise UserError(f"{where} holds token ids. To use those, give vocab='ids'.")
    ids = np.trim_zeros(ids, "b").tolist()
    return vocabulary.decode(ids[:-1] if ids[-1:] == [vocabulary.eos_id] else ids)


def _columns(data: Any, name: str) -> Iterator[Mapping[str, Any]]:
    """The data as dicts of columns, each of which holds some examples."""
    if isinstance(data, Mapping):
        yield data
        return
    if not isinstance(data.element_spec, Mapping):
        data = data.map(lambda *x: dict(zip(["text"] if len(x) == 1 else _PAIR, x, strict=True)))
    if data.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise UserError(f"{name} never ends, and text is read whole. Leave repeat() out.")
    specs = data.element_spec.values()
    batched = any((x.shape.rank or 0) > (x.dtype != tf.string) for x in specs)
    for element in data.as_numpy_iterator():
        yield element if batched else {key: [x] for key, x in element.items()}


def _listed(column: Any, what: str) -> list[Any]:
    """A column as a list of its examples. Messages call it `what`."""
    if hasattr(column, "to_list"):  # A ragged tensor, or a table's column.
        return column.to_list()
    column = column.numpy() if tf.is_tensor(column) else column
    if isinstance(column, str | bytes) or not isinstance(column, Iterable):
        raise UserError(f"{what} must be a list of examples, not one {type(column).__name__}.")
    return list(column)


def _is_number(value: Any) -> bool:
    """NaN is none, since a table has that for a missing value."""
    return isinstance(value, Real) and math.isfinite(value)


def _records(data: Any, vocabulary: Vocabulary, reading: Reading, name: str) -> Iterator[Record]:
    """A record for each example, with its chosen fields as text.

    `data` is a dict of columns or a `tf.data.Dataset`, which messages call `name`. `reading` holds
    the user's choice of fields; without one they are guessed.
    """
    numbers = itertools.count(1)
    for columns in _columns(data, name):
        if reading.fields:
            fields = named_among(columns, reading.fields)
            wanted = str(reading.fields)
        else:
            fields = guess_fields(tuple(columns), reading.rules)
            wanted = "'text', or 'inputs' and 'targets'"
        if fields is None:
            raise UserError(f"{name} needs {wanted}, not {list(columns)}.")
        names = [*fields.names, *(x for x in (TOOLS, TEMPLATE_VARIABLES) if x in columns)]
        lists = [_listed(columns[key], f"'{key}' of {name}") for key in names]
        if len(set(map(len, lists))) > 1:
            raise UserError(f"The lists {names} of {name} differ in their numbers of examples.")
        for row in zip(*lists, strict=True):
            where = f"Example {next(numbers)} of {name}"
            values = dict.fromkeys(columns)
            for key, value in zip(names, row, strict=True):
                if key not in fields.names or is_messages(value):
                    values[key] = value
                elif key == fields.target and _is_number(value):  # It may be a label.
                    values[key] = str(value)
                elif not (key == fields.detail and value is None):
                    values[key] = as_text(value, vocabulary, where)
            yield Record(where, values, fields)


def text_source(data: Any, vocabulary: Vocabulary, reading: Reading, name: str) -> Source:
    """The data's documents or pairs. It is read just once, since its order may change each time.

    `data` is a dict of columns or a `tf.data.Dataset`, which messages call `name`. `reading` holds
    the user's choice of fields.
    """
    records = _records(data, vocabulary, reading, name)
    examples: list[RawExample] = list(counted_examples(name, records, reading, Notes()))
    digest = hashlib.sha256()
    for example in examples:
        digest.update(example_bytes(example))
    return Source(name, digest.hexdigest(), lambda: examples)


def record_source(data: Any, name: str) -> RecordSource:
    """A record for each example of a dict of columns or a `tf.data.Dataset`, with every field."""
    records: list[Record] = []
    for columns in _columns(data, name):
        lists = [_listed(column, f"'{key}' of {name}") for key, column in columns.items()]
        if len(set(map(len, lists))) > 1:
            raise UserError(f"The lists of {name} differ in their numbers of examples.")
        for row in zip(*lists, strict=True):
            values = [x.decode() if isinstance(x, bytes) else x for x in row]
            where = f"Example {len(records) + 1} of {name}"
            records.append(Record(where, dict(zip(columns, values, strict=True))))
    return RecordSource.of_list(name, records)
