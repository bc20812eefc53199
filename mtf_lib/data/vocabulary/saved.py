"""The copy of its vocabulary that a run or a prepared corpus keeps."""

from mtf_lib.data.vocabulary.kinds import (
    ByteVocabulary,
    IdVocabulary,
    SentencePieceVocabulary,
    Vocabulary,
    extended,
)
from mtf_lib.data.vocabulary.tokenizer_json import TokenizerVocabulary
from mtf_lib.system import files, stored
from mtf_lib.system.errors import UserError

FORMAT_VERSION = 1
_RECORD, _MODEL = "vocab.json", "vocab.model"


def save_vocabulary(vocabulary: Vocabulary, folder: str) -> None:
    if vocabulary.model:
        files.write_atomically(f"{folder}/{_MODEL}", vocabulary.model)
    stored.write_record(f"{folder}/{_RECORD}", FORMAT_VERSION, vocabulary.record)


def has_saved_vocabulary(folder: str) -> bool:
    return files.gfile.exists(f"{folder}/{_RECORD}")


def saved_vocabulary(folder: str) -> Vocabulary:
    record, path = stored.read_record(f"{folder}/{_RECORD}", FORMAT_VERSION), f"{folder}/{_MODEL}"
    if record is None:
        raise UserError(f"{folder} has lost its vocabulary, {_RECORD}.")
    kind = record.pop("kind", None)
    if kind == ByteVocabulary.kind:
        return extended(ByteVocabulary(), **record)
    if kind == IdVocabulary.kind:
        return IdVocabulary(**record)
    if not files.gfile.exists(path):
        raise UserError(f"{folder} has lost its vocabulary, {_MODEL}.")
    if kind == TokenizerVocabulary.kind:
        return TokenizerVocabulary(files.read_bytes(path), **record, name=path)
    return extended(SentencePieceVocabulary.read(path), **record)
