"""Data that a Python program hands over: a dict of arrays or lists, or a `tf.data.Dataset`."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from mtf_lib.compat.tensorflow import tf
from mtf_lib.data.arrangement import Arrangement
from mtf_lib.data.arrays import ArrayRows, DatasetRows
from mtf_lib.data.examples import Example, Pair, Record, chosen_fields
from mtf_lib.data.images.rows import ImageRows
from mtf_lib.data.images.sources import of_arrays
from mtf_lib.data.readers.sources import Source
from mtf_lib.data.rows import Rows
from mtf_lib.data.settings import Data
from mtf_lib.data.vocabulary.kinds import IdVocabulary, Vocabulary
from mtf_lib.models.form import Kind
from mtf_lib.system.errors import UserError

_PAIR = ("inputs", "targets")


def as_text(value: Any, vocabulary: Vocabulary, where: str) -> str:
    """A string, or under an `IdVocabulary` a row of ids."""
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
    """Runs of examples."""
    if isinstance(data, Mapping):
        yield data
        return
    if not isinstance(data.element_spec, Mapping):
        data = data.map(lambda *x: dict(zip(["text"] if len(x) == 1 else _PAIR, x, strict=True)))
    if data.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise UserError(f"{name} never ends, and text is read whole. Leave repeat() out.")
    specs = data.element_spec.values()
    batched = any((x.shape.rank or 0) > (x.dtype != tf.string) for x in specs)
    for found in data.as_numpy_iterator():
        yield found if batched else {key: [x] for key, x in found.items()}


def _listed(column: Any, what: str) -> list[Any]:
    if hasattr(column, "to_list"):  # A ragged tensor, or a table's column.
        return column.to_list()
    column = column.numpy() if tf.is_tensor(column) else column
    if isinstance(column, str | bytes) or not isinstance(column, Iterable):
        raise UserError(f"{what} must be a list of examples, not one {type(column).__name__}.")
    return list(column)


def _source(data: Any, vocabulary: Vocabulary, name: str) -> Source:
    """It is read just once, since a data set may give another order each time."""
    examples: list[Example] = []
    digest, numbers = hashlib.sha256(), itertools.count(1)
    for columns in _columns(data, name):
        names = chosen_fields(columns)
        if names is None:
            raise UserError(f"{name} needs 'text', or 'inputs' and 'targets', not {list(columns)}.")
        lists = [_listed(columns[key], f"'{key}' of {name}") for key in names]
        if len(set(map(len, lists))) > 1:
            raise UserError(f"The lists {names} of {name} differ in their numbers of examples.")
        for first, *second in zip(*lists, strict=True):
            where = f"Example {next(numbers)} of {name}"
            texts = [as_text(first, vocabulary, where)]
            # A target that is one number is a label.
            texts += [
                str(x) if isinstance(x, Integral) else as_text(x, vocabulary, where) for x in second
            ]
            x = Record(where, dict(zip(names, texts, strict=True))).example(names)
            digest.update(repr((x.inputs, x.targets) if isinstance(x, Pair) else x).encode())
            examples.append(x)
    return Source(name, digest.hexdigest(), lambda: examples)


def rows_in_memory(data: Any, settings: Data, arrangement: Arrangement, training: bool) -> Rows:
    name = "the training data" if training else "the data"
    if not isinstance(data, Mapping | tf.data.Dataset):
        raise UserError(
            f"Data is a dict of arrays, a tf.data.Dataset, or paths, not {type(data).__name__}."
        )
    if arrangement.form.is_of_images and isinstance(data, Mapping):
        sets = [of_arrays(data, name, "train" if training else "test")]
        return ImageRows(sets, arrangement.form, name, settings.augmentation)
    if arrangement.form.kind is Kind.ARRAYS:
        make = ArrayRows if isinstance(data, Mapping) else DatasetRows
        return make(data, arrangement.form.features, name)
    return settings.rows_of(_source(data, arrangement.vocabulary, name), arrangement, training)
