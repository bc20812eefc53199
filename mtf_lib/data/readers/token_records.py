"""Tensor2Tensor's data files: TFRecords whose examples hold token ids."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from mtf_lib.compat.tensorflow import tf, tf1
from mtf_lib.data.reading import IdMeanings
from mtf_lib.data.records import Record
from mtf_lib.data.token_ids import DecodedText, without_end
from mtf_lib.system import files
from mtf_lib.system.errors import UserError

MAX_RECORD_TOKENS = 2**26
_SHARD_NAME = re.compile(r".*-(train|dev|test)-\d+-of-\d+", re.IGNORECASE)
_SIDES = ("inputs", "targets")

Arrays = Mapping[str, np.ndarray]


def holds_token_records(path: str) -> bool:
    """Whether a file is a TFRecord, by its suffix, or by a shard's name and its first bytes."""
    if path.lower().endswith((".tfrecord", ".tfrecords")):
        return True
    if not _SHARD_NAME.fullmatch(path):
        return False
    with files.reading_input(path), files.gfile.GFile(path, "rb") as file:
        # A record starts with its size in 64 bits. No text has four zeros there.
        return file.read(8)[4:] == bytes(4)


def _arrays_in(path: str) -> Iterator[tuple[str, Arrays]]:
    """Where each record of a file stands, and its lists of integers by name."""
    number = 0
    try:
        for number, serialized in enumerate(tf1.io.tf_record_iterator(path), 1):
            where = f"{path}, record {number}"
            yield where, _parsed(serialized, where)
    except tf.errors.DataLossError:
        raise UserError(
            f"{path}, record {number + 1}: this is damaged or cut short, or is no uncompressed "
            "TFRecord."
        ) from None
    except files.STORAGE_ERRORS as error:
        raise files.input_error(path, error) from error


def _parsed(serialized: bytes, where: str) -> Arrays:
    """The integer features of a `tf.train.Example`, which must include `targets`."""
    try:
        features = tf.train.Example.FromString(serialized).features.feature
    except Exception:  # Each implementation of protocol buffers has an error of its own.
        raise UserError(f"{where}: this is no tf.train.Example.") from None
    lists = {name: x.int64_list.value for name, x in features.items() if x.HasField("int64_list")}
    if "targets" not in lists:
        raise UserError(
            f"{where}: expected token ids in 'targets', but the features are {sorted(features)}."
        )
    if sum(map(len, lists.values())) > MAX_RECORD_TOKENS:
        raise UserError(f"{where} passes the limit of {MAX_RECORD_TOKENS:,} numbers.")
    return {name: np.array(values, np.int64) for name, values in lists.items()}


def _by_segment(arrays: Arrays, side: str, where: str) -> dict[int, np.ndarray]:
    """The ids of each example on one side of a record, by its number. A packed one has many."""
    ids = arrays[side]
    segments = arrays.get(f"{side}_segmentation")
    if segments is None:
        return {1: ids}
    if len(segments) != len(ids):
        raise UserError(f"{where}: '{side}' and '{side}_segmentation' differ in length.")
    order = np.argsort(segments, kind="stable")
    numbers, starts = np.unique(segments[order], return_index=True)
    pieces = zip(numbers.tolist(), np.split(ids[order], starts[1:]), strict=False)
    return {number: piece for number, piece in pieces if number}


def _as_text(ids: np.ndarray, meanings: IdMeanings, where: str) -> DecodedText:
    """The text of some ids, without their padding and their end of sequence."""
    vocabulary = meanings.vocabulary
    unknown = ids[(ids < 0) | (ids >= vocabulary.usable)]
    if len(unknown):
        raise UserError(
            f"{where} has the id {unknown[0]}, which the vocabulary {vocabulary.fingerprint} "
            "lacks. Give the data's own file as --vocab."
        )
    ids = without_end(np.trim_zeros(ids, "b"), vocabulary).astype(np.int32)
    return DecodedText(vocabulary.decode(ids.tolist()), ids)


def _class_name(ids: np.ndarray, meanings: IdMeanings, where: str) -> str:
    if len(ids) != 1 or not 0 <= ids[0] < len(meanings.classes):
        raise UserError(
            f"{where}: the target must be one class from 0 to {len(meanings.classes) - 1}, not "
            f"{ids[:8].tolist()}."
        )
    return meanings.classes[ids[0]]


def token_records(path: str, meanings: IdMeanings | None) -> Iterator[Record]:
    """A record for each example of a file: `inputs` and `targets`, or for a document `text`."""
    if meanings is None:
        raise UserError(
            f"{path} holds token ids. Those are for training, evaluating, scoring and preparing, "
            "with the file of their vocabulary as --vocab."
        )
    read_target = _class_name if meanings.classes else _as_text
    for where, arrays in _arrays_in(path):
        targets = _by_segment(arrays, "targets", where)
        # A language model's records have no inputs, or just a 0.
        if not arrays.get("inputs", np.zeros(0)).any():
            for ids in targets.values():
                yield Record(where, {"text": _as_text(ids, meanings, where)})
            continue
        inputs = _by_segment(arrays, "inputs", where)
        if inputs.keys() != targets.keys():
            raise UserError(f"{where}: its inputs and its targets have different segments.")
        for number, ids in inputs.items():
            texts = _as_text(ids, meanings, where), read_target(targets[number], meanings, where)
            yield Record(where, dict(zip(_SIDES, texts, strict=True)))
