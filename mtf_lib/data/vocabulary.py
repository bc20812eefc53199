"""Turning text into token ids and back."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import sentencepiece

from mtf_lib.core import files, stored
from mtf_lib.core.errors import UserError

FORMAT_VERSION = 1
_RECORD, _MODEL = "vocab.json", "vocab.model"


class Vocabulary(ABC):
    """Every example is read after `start_id`, and ends with `eos_id`."""

    kind: str
    size: int
    start_id = 0
    eos_id = 1
    unknown_id: int | None = None
    # Never a target, so never sampled.
    control_ids: tuple[int, ...] = (0,)
    model = b""

    @abstractmethod
    def encode_all(self, texts: Sequence[str], threads: int = 1) -> list[np.ndarray]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0].tolist()

    def continuation(self, prompt: Sequence[int], ids: Sequence[int]) -> str:
        """The text that `ids` add to `prompt`. Decoded alone, they could lose a leading space."""
        before, after = self.decode(prompt), self.decode([*prompt, *ids])
        return after.removeprefix(before) if after.startswith(before) else self.decode(ids)

    @property
    def fingerprint(self) -> str:
        """Names the vocabulary in messages, and differs if any token does."""
        digest = f", {hashlib.sha256(self.model).hexdigest()[:16]}" if self.model else ""
        return f"{self.kind} ({self.size} ids{digest})"

    def save(self, folder: str) -> None:
        if self.model:
            files.write_atomically(f"{folder}/{_MODEL}", self.model)
        stored.write_record(f"{folder}/{_RECORD}", FORMAT_VERSION, {"kind": self.kind})


class ByteVocabulary(Vocabulary):
    """UTF-8 bytes, after the start and the end of sequence."""

    kind = "bytes"
    _OFFSET = 2
    size = 256 + _OFFSET

    def encode_all(self, texts: Sequence[str], threads: int = 1) -> list[np.ndarray]:
        return [np.frombuffer(t.encode(), np.uint8).astype(np.int32) + self._OFFSET for t in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(i - self._OFFSET for i in ids if i >= self._OFFSET).decode(errors="replace")


class SentencePieceVocabulary(Vocabulary):
    kind = "sentencepiece"

    def __init__(self, model: bytes, name: str = "The vocabulary") -> None:
        self.model = model
        self._pieces = pieces = sentencepiece.SentencePieceProcessor()
        try:
            pieces.load_from_serialized_proto(model)
        except (RuntimeError, ValueError, OSError):
            raise UserError(f"{name} is not a SentencePiece model.") from None
        if pieces.eos_id() < 0:
            raise UserError(f"{name} has no end-of-sequence piece. Train it with an eos_id.")
        self.size, self.eos_id = pieces.get_piece_size(), pieces.eos_id()
        self.unknown_id = pieces.unk_id()
        self.control_ids = tuple(i for i in (pieces.bos_id(), pieces.pad_id()) if i >= 0)
        self.start_id = (*self.control_ids, self.eos_id)[0]

    @classmethod
    def read(cls, path: str) -> "SentencePieceVocabulary":
        try:
            return cls(files.read_bytes(path), path)
        except files.STORAGE_ERRORS as error:
            raise UserError(
                f"Cannot read the vocabulary {path}: {files.reason(error)}. A vocabulary is "
                "'bytes', a SentencePiece model, or the size of one to train."
            ) from error

    def encode_all(self, texts: Sequence[str], threads: int = 1) -> list[np.ndarray]:
        encoded = self._pieces.encode(list(texts), num_threads=threads)
        return [np.array(ids, np.int32) for ids in encoded]

    def decode(self, ids: Sequence[int]) -> str:
        return self._pieces.decode(list(ids)) if len(ids) else ""


def has_saved_vocabulary(folder: str) -> bool:
    return files.gfile.exists(f"{folder}/{_RECORD}")


def saved_vocabulary(folder: str) -> Vocabulary:
    """The vocabulary that `Vocabulary.save` put in `folder`."""
    record = stored.read_record(f"{folder}/{_RECORD}", FORMAT_VERSION)
    if record is None:
        raise UserError(f"{folder} has lost its vocabulary, {_RECORD}.")
    if record.get("kind") == ByteVocabulary.kind:
        return ByteVocabulary()
    return SentencePieceVocabulary.read(f"{folder}/{_MODEL}")
