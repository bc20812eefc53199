"""What `--vocab` names: bytes, a file, or the kind and size of a vocabulary to train."""

import re
from collections.abc import Callable
from typing import NamedTuple

from mtf_lib.data.vocabulary.kinds import ByteVocabulary, SentencePieceVocabulary, Vocabulary
from mtf_lib.data.vocabulary.subwords import SubwordVocabulary
from mtf_lib.data.vocabulary.words import WordVocabulary
from mtf_lib.system import files
from mtf_lib.system.errors import UserError

_MAX_FILE_BYTES = 2**28
# Each makes a vocabulary from a file's content and its name. A kind is also its files' suffix.
READERS: dict[str, Callable[[bytes, str], Vocabulary]] = {
    SentencePieceVocabulary.kind: SentencePieceVocabulary,
    SubwordVocabulary.kind: SubwordVocabulary,
    WordVocabulary.kind: WordVocabulary,
}


class ToTrain(NamedTuple):
    """The kind and the size of a vocabulary that is to be made from the data."""

    kind: str
    size: int


def to_train(name: str | int | None) -> ToTrain | None:
    """What a name such as 8192 or 'subwords:8192' asks for. None for any other name."""
    match = re.fullmatch(r"(?:(subwords|tokens):)?(\d{1,18})", str(name).lower())
    return match and ToTrain(match[1] or SentencePieceVocabulary.kind, int(match[2]))


def named_vocabulary(name: str) -> Vocabulary:
    """'bytes', or the vocabulary in a file: `.subwords`, `.tokens`, or a SentencePiece model."""
    if name.lower() == ByteVocabulary.kind:
        return ByteVocabulary()
    path = files.absolute(name)
    stat = files.stat(path)
    if stat and stat.length > _MAX_FILE_BYTES:
        raise UserError(f"The vocabulary {path} passes the limit of {_MAX_FILE_BYTES:,} bytes.")
    try:
        content = files.read_bytes(path)
    except files.STORAGE_ERRORS as error:
        raise UserError(
            f"Cannot read the vocabulary {path}: {files.reason(error)}. A vocabulary is 'bytes', a "
            "SentencePiece model, a .subwords or .tokens file, or the size of one to train."
        ) from error
    # Tensor2Tensor's older subword files have no suffix.
    has_subwords = content.startswith(b"'<pad>")
    kind = SubwordVocabulary.kind if has_subwords else path.rpartition(".")[2].lower()
    return READERS.get(kind, SentencePieceVocabulary)(content, path)
