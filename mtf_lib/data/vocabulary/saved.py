"""The copy of its vocabulary that a run or a prepared corpus keeps."""

import hashlib
from typing import Any

from mtf_lib.data.vocabulary.faults import known_faults
from mtf_lib.data.vocabulary.kinds import (
    ByteVocabulary,
    IdVocabulary,
    Vocabulary,
    add_sentinels,
)
from mtf_lib.data.vocabulary.naming import READERS
from mtf_lib.data.vocabulary.tokenizer_json import TokenizerVocabulary
from mtf_lib.system import files, stored
from mtf_lib.system.progress import log

FORMAT_VERSION = 2
RECORD_FILE = "vocab.json"
MODEL_FILE = "vocab.model"
KINDS_WITH_A_MODEL = (*READERS, TokenizerVocabulary.kind)


def save_vocabulary(vocabulary: Vocabulary, folder: str) -> None:
    """Writes `vocab.json` into a folder, and `vocab.model` if the vocabulary has a model.

    The record comes first, since it shows that the folder's other files are ours.
    """
    digest = hashlib.sha256(vocabulary.model).hexdigest()
    record = vocabulary.record | ({"model_sha256": digest} if vocabulary.model else {})
    stored.write_record(f"{folder}/{RECORD_FILE}", FORMAT_VERSION, record)
    if vocabulary.model:
        files.write_atomically(f"{folder}/{MODEL_FILE}", vocabulary.model)


def has_saved_vocabulary(folder: str) -> bool:
    return files.exists(f"{folder}/{RECORD_FILE}")


def _read_model(folder: str, digest: str | None) -> bytes:
    """The content of `vocab.model`, checked against its SHA-256 `digest`.

    Format version 1 has no digest. There, the fingerprint in each checkpoint covers the model.
    """
    path = f"{folder}/{MODEL_FILE}"
    model = files.read_if_present(path)
    if model is None:
        raise stored.DamagedError(f"{folder} has lost its vocabulary, {MODEL_FILE}.")
    if digest not in (None, hashlib.sha256(model).hexdigest()):
        raise stored.DamagedError(f"{path} is damaged: it has changed since it was written.")
    return model


def _from_record(folder: str, record: dict[str, Any]) -> Vocabulary:
    """Builds the vocabulary that the fields of a folder's `vocab.json` describe."""
    kind = record.pop("kind")
    if kind == ByteVocabulary.kind:
        return add_sentinels(ByteVocabulary(), **record)
    if kind == IdVocabulary.kind:
        return IdVocabulary(**record)
    model = _read_model(folder, record.pop("model_sha256", None))
    name = f"{folder}/{MODEL_FILE}"
    if kind == TokenizerVocabulary.kind:
        return TokenizerVocabulary(model, **record, name=name)
    return add_sentinels(READERS[kind](model, name), **record)


def saved_vocabulary(folder: str) -> Vocabulary:
    """Loads the vocabulary that `save_vocabulary` wrote into a folder."""
    path = f"{folder}/{RECORD_FILE}"
    versioned = stored.read_versioned(path, FORMAT_VERSION)
    if versioned is None:
        raise stored.DamagedError(f"{folder} has lost its vocabulary, {RECORD_FILE}.")
    version, record = versioned
    try:
        vocabulary = _from_record(folder, record)
    except (TypeError, KeyError, IndexError) as error:
        raise stored.DamagedError(f"{path} is damaged: {error}.") from error
    if version == 1:
        for fault in known_faults(vocabulary):
            log.warning("%s: %s", folder, fault)
    return vocabulary
